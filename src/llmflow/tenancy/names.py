"""What a name may be. ASCII only and compared exactly, so that no two spellings merge."""

import re

NAME_RULE = "1 to 64 of A-Z, a-z, 0-9, '_', '.' and '-'"
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def is_name(text: str) -> bool:
    """Whether `text` can name an organisation, team, project, pool or tag."""
    return _NAME.fullmatch(text) is not None
