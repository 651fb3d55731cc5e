"""Where a zoo keeps what, relative to its folder."""

MANIFEST_FILE = "models.toml"
BUILD, DIST = "build", "dist"
STATE = f"{BUILD}/.state"
SCRATCH = f"{STATE}/scratch"
JOURNAL = f"{STATE}/journal"
LAST_RUN = f"{BUILD}/last-run.json"
