"""Installed packages, linked into another folder. It stands for a download by pip, and holds nothing else."""

import importlib.metadata

from packaging.requirements import Requirement


def lend(folder, requirements):
    folder.mkdir(parents=True, exist_ok=True)
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name.lower(), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        package = importlib.metadata.distribution(wanted.name)
        for top in {line.partition("/")[0].partition(",")[0] for line in package.read_text("RECORD").splitlines()}:
            if top not in ("..", "__pycache__") and not (folder / top).is_symlink():
                (folder / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *wanted.extras)):
                waiting.append(needed)
    return folder
