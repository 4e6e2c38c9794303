"""Data sets of the UCR archive by name: embedded, from a local copy, or downloaded once."""

import http.client
import io
import re
import urllib.request
import zipfile
from pathlib import Path, PurePosixPath

from fmd_jax import __version__, files
from fmd_jax.errors import InputError

# The archive's own site, and sktime's mirror of it.
SOURCES = (
    "https://timeseriesclassification.com/aeon-toolkit/{name}.zip",
    "https://github.com/sktime/sktime-datasets/raw/main/TSC/{name}.zip",
)
TIMEOUT_SECONDS = 60
EMBEDDED = Path(__file__).parent / "embedded"
_SUFFIXES = (".tsv", ".ts", ".txt", "", ".arff", ".npz")


def _pair_in(folder: Path, name: str) -> tuple[Path, Path] | None:
    for place in (folder / name, folder):
        for suffix in _SUFFIXES:
            train, test = (place / f"{name}_{split}{suffix}" for split in ("TRAIN", "TEST"))
            if train.is_file() and test.is_file():
                return train, test
    return None


def _download(url: str, name: str, folder: Path) -> None:
    # Some hosts refuse Python's default user agent.
    request = urllib.request.Request(url, headers={"User-Agent": f"fmd_jax/{__version__} (dataset downloader)"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        archive = zipfile.ZipFile(io.BytesIO(response.read()))
    members = {PurePosixPath(member).name: member for member in archive.namelist()}
    for suffix in _SUFFIXES:
        pair = [f"{name}_{split}{suffix}" for split in ("TRAIN", "TEST")]
        if all(file in members for file in pair):
            with files.atomic(folder) as scratch:
                scratch.mkdir()
                for file in pair:
                    (scratch / file).write_bytes(archive.read(members[file]))
            return
    raise zipfile.BadZipFile("it holds no TRAIN and TEST files")


def locate(name: str, root: str = "") -> tuple[Path, Path]:
    """The training and test files of a set."""
    if not re.fullmatch(r"\w+", name):
        raise InputError(f"config.data.name={name!r} is no UCR name such as ECG200; give a file in config.data.train")
    cache = files.cache_folder() / "ucr"
    for folder in (Path(root).expanduser(), EMBEDDED) if root else (EMBEDDED, cache):
        if pair := _pair_in(folder, name):
            return pair
    if root:
        raise InputError(
            f"{name} is not under config.data.root; put {name}_TRAIN.tsv and {name}_TEST.tsv in {Path(root) / name}"
        )
    failures = []
    for url in (source.format(name=name) for source in SOURCES):
        try:
            _download(url, name, cache / name)
            return locate(name)
        except (OSError, http.client.HTTPException, zipfile.BadZipFile) as error:
            failures.append(f"{url} ({error})")
    raise InputError(
        f"cannot download {' or '.join(failures)}; put {name}_TRAIN.tsv and {name}_TEST.tsv "
        f"(or .ts) in {cache / name}, or set config.data.root to a copy of the archive"
    )
