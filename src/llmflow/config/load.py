"""A configuration file, from its path to its settings."""

from dataclasses import dataclass
from functools import cache

from llmflow.config.advice import advise
from llmflow.config.build import build_settings
from llmflow.config.decode import decode
from llmflow.config.diagnostics import ConfigError, Diagnostic, Invalid, Report
from llmflow.config.files import FileKind, FileReader, decode_text
from llmflow.config.hcl.parser import parse
from llmflow.config.rules import check_rules
from llmflow.config.schema import GATEWAY
from llmflow.config.settings import Settings

__all__ = ["ConfigError", "FileReader", "Loaded", "load_settings"]


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    warnings: tuple[Diagnostic, ...]


def load_settings(path: str, read_file: FileReader, *, secrets: bool = True) -> Loaded:
    """Reads the file and those that it names. Raises `ConfigError` with all their errors.

    Without `secrets`, the files that it names are not opened, and the settings are unfit to serve with.
    """
    try:
        text = decode_text(read_file(path, FileKind.CONFIGURATION))
    except Invalid as why:
        raise ConfigError([Diagnostic(path, 1, 1, "Unreadable configuration", f"the file {why}")]) from None
    report = Report(path, text)
    if body := parse(text, report):
        read_named = cache(read_file) if secrets else None  # many upstreams name the same file
        root = decode(body, GATEWAY, report, read_named)
        check_rules(root, report)
    if report.errors:
        raise ConfigError(sorted(report.errors))
    settings = build_settings(root)
    advise(root, settings, report)
    return Loaded(settings, tuple(sorted(report.warnings)))
