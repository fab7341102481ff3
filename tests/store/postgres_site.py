from tests.support.command import write_site


def write_postgres_site(folder, dsn):
    """A gateway.hcl on SQLite, and a postgres.hcl that differs only in its store."""
    write_site(folder, "http://127.0.0.1:1")  # for commands that call no upstream
    (folder / "pg.dsn").write_text(dsn)
    old = (folder / "gateway.hcl").read_text()
    new = old.replace('"sqlite"', '"postgres"').replace('path = "gateway.db"', 'dsn_file = "pg.dsn"')
    (folder / "postgres.hcl").write_text(new)
