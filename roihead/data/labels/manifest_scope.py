"""Which part of a folder a manifest speaks for."""

import functools
import os
from collections.abc import Iterable, Sequence

from .folder import ROLE_FOLDERS, parent_of, stem_of


class ManifestScope:
    """A manifest speaks for its folder, except for the subfolders that are data sets of their own.

    Args:
        manifests: the manifests that were followed.
        listed_images: the images that they list.
    """

    def __init__(self, manifests: Iterable[str], listed_images: Sequence[str]) -> None:
        self._manifests = {f"{parent_of(path)}/": path for path in manifests}
        self.homes = tuple(self._manifests)
        self._listed_images = listed_images

    def manifest_above(self, path: str) -> str | None:
        """Returns the nearest manifest whose folder holds a file."""
        homes = [home for home in self.homes if path.startswith(home)]
        return self._manifests[max(homes)] if homes else None

    def speaks_for(self, path: str) -> bool:
        """Tells whether a file lies beside a manifest, or in a subfolder that it lists some images of."""
        if not path.startswith(self.homes):
            return False
        subfolder = self._subfolder_of(path)
        return os.path.basename(subfolder).lower() in ROLE_FOLDERS or subfolder in self._listed_subfolders

    def leaves_out(self, image: str, label_files: Iterable[str]) -> bool:
        """Tells whether an image that no manifest lists must go unused.

        It is used if it shares a subfolder of its own with its labels. But one with the name of a listed image is taken
        for a converted copy, which could bring a validation image into training.
        """
        if not image.startswith(self.homes):
            return False
        subfolder = f"{self._subfolder_of(image)}/"
        has_own_labels = any(path.startswith(subfolder) for path in label_files)
        return self.speaks_for(image) or not has_own_labels or stem_of(image) in self._listed_stems

    def subfolders_apart(self, folders: Iterable[str]) -> tuple[str, ...]:
        """Returns the subfolders around `folders` that no manifest speaks for, each with a slash at its end."""
        paths = [f"{folder}/" for folder in folders]
        return tuple({f"{self._subfolder_of(path)}/" for path in paths if not self.speaks_for(path)})

    def _subfolder_of(self, path: str) -> str:
        """Returns the child of the nearest manifest's folder that holds a file, or "" for a file beside it."""
        home = max((home for home in self.homes if path.startswith(home)), default="")
        name, slash, _ = path[len(home) :].partition("/")
        return home + name if slash else ""

    @functools.cached_property
    def _listed_subfolders(self) -> set[str]:
        return {self._subfolder_of(f"{folder}/") for folder in set(map(parent_of, self._listed_images))}

    @functools.cached_property
    def _listed_stems(self) -> set[str]:
        return set(map(stem_of, self._listed_images))
