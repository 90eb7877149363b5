"""Write the repository's public URL into the catalog entry and CMakeLists.txt, which the catalog reads as plain text.

python Resources/set_repository_url.py [URL]    by default, the URL of the git remote `origin`
"""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENTRY_PATH = ROOT / "Resources" / "LungCAD.json"
REMOTE_PATTERN = re.compile(r"(?:https://|ssh://)?(?:[^@/]+@)?([\w-]+(?:\.[\w-]+)+)[:/]([\w./-]+?)(?:\.git)?/?")
"""Captures the host and the path. It drops a user name or token, which must not be published."""


def get_origin_url() -> str:
    process = subprocess.run(["git", "remote", "get-url", "origin"], cwd=ROOT, capture_output=True, text=True)
    return process.stdout.strip()


def set_repository_url(remote_url: str) -> None:
    match = REMOTE_PATTERN.fullmatch(remote_url)
    if match is None:
        sys.exit("Give the repository's public URL, as https://HOST/OWNER/SlicerLungCAD.")
    homepage = f"https://{match[1]}/{match[2]}"
    previous_homepage = json.loads(ENTRY_PATH.read_text())["scm_url"].removesuffix(".git")
    for path in (ENTRY_PATH, ROOT / "CMakeLists.txt"):
        path.write_text(path.read_text().replace(previous_homepage, homepage), newline="\n")
    print(f"The homepage is now {homepage}")


if __name__ == "__main__":
    set_repository_url(sys.argv[1] if sys.argv[1:] else get_origin_url())
