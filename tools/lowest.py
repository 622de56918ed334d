"""python tools/lowest.py FOLDER: installs the lowest versions that the extras allow.

With FOLDER on PYTHONPATH, they stand in for the versions that the environment has.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Another package names the one version that it takes of each of these.
FOLLOWERS = {"pydantic-core", "psycopg-binary", "opentelemetry-semantic-conventions"}


def name_of(requirement):
    return re.match(r"[\w.-]*", requirement)[0].lower().replace("_", "-")


def main(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = [each for extra in project["optional-dependencies"].values() for each in extra]
    if unbounded := [each for each in bounds if ">=" not in each]:
        sys.exit(f"Give {unbounded[0]} a lower bound in pyproject.toml.")
    # The tests read metrics through the SDK, which works only with the API of its own version.
    bounds += [each.replace("-api", "-sdk") for each in bounds if "opentelemetry-api" in each]
    free = FOLLOWERS | set(map(name_of, bounds))
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    constraints = folder / "constraints.txt"
    constraints.write_text("\n".join(pin for pin in pins if name_of(pin) not in free))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    lowest = [each.replace(">=", "==") for each in bounds]
    subprocess.run([*pip, "--target", folder, "--constraint", constraints, *lowest], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
