"""`ImagesBatch`: its files and views. The actions that change images are in `geometric`, `color` and `mixing`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import as_names, index_of, set_component
from batchflow_lite.data.files import IMAGE_SUFFIXES, FilesIndex
from batchflow_lite.data.items import map_rows
from batchflow_lite.data.types import Names, Source
from batchflow_lite.display.html import Picture
from batchflow_lite.display.plots import plot_images
from batchflow_lite.errors import ItemError, check_names
from batchflow_lite.images.color import ColorActions
from batchflow_lite.images.files import IN_MEMORY, MODES, as_pillow, encode_image, name_of, read_image
from batchflow_lite.images.geometric import GeometricActions
from batchflow_lite.images.mixing import MixingActions
from batchflow_lite.images.transform import images_in, is_mask, shapes, uniform_images
from batchflow_lite.rows import as_objects, stack_items
from batchflow_lite.storage.files import atomic_write

DType = type | str | np.dtype
Titles = str | Sequence[object] | np.ndarray | None

_NEARLY_EQUAL = 0.03
MIN_SHOWN, _THUMBNAIL = 5, 96


class ImagesBatch(GeometricActions, ColorActions, MixingActions):
    """A batch of images: one array of items × rows × columns × channels, or an array of arrays if sizes differ.

    Every action that changes images takes `src` and `dst`, each a component or a list, and `p`, the probability
    that an item is changed. A `shape` is (rows, columns), and a place is (x, y). An argument in `P(...)` has a value
    for each item. Components with `mask` in their name move with the images, by nearest-neighbour sampling.
    """

    components = ("images", "labels", "masks")
    apply_defaults = {"src": "images"}  # noqa: RUF012
    _fewest_components = 1
    #: For each component from files, their paths and the logarithms of their widths over their heights.
    _loaded: Mapping[str, tuple[list[Any], np.ndarray]] = MappingProxyType({})
    #: The component that was written to each folder with each extension.
    _dumped: Mapping[tuple[Path, str], str] = MappingProxyType({})

    @action(pure=True)
    def load(
        self,
        src: Source | FilesIndex = None,
        fmt: str | None = None,
        dst: Names = None,
        components: Names = None,
        **options: object,
    ) -> Self:
        """Read image files, or with any other source do as `Batch.load` does.

        Args:
            src: By default the files of a `FilesIndex`, or else the paths in `dst`. With a folder or another
                `FilesIndex`, the file of each item's id, whatever its extension. If `dst` holds the content of
                files as bytes, such as an upload, those are decoded.
            fmt: `'image'`.
            dst: The component to fill; by default `images`.
            components: The same as `dst`.
            **options: `shape`, rows and columns to resize to, which is faster than a `resize` afterwards; `mode`:
                `'rgb'`, `'grey'` or `'rgba'` for 8 bits a channel, or `'raw'`, a mask's default, for what is stored;
                and `frame`, which one to take of an animation or a TIFF file of several pages.

        Returns:
            This batch.
        """
        is_folder = isinstance(src, FilesIndex) or (isinstance(src, str | os.PathLike) and Path(src).is_dir())
        if fmt != "image" and not (fmt is None and (src is None or is_folder)):
            return super().load(src, fmt, dst, components, **options)
        check_names("argument of load", options, ["src", "fmt", "dst", "components", "shape", "mode", "frame"])
        for name in as_names(dst or components or "images"):
            self._load_images(src, name, options.get("mode"), options.get("shape"), options.get("frame"))
        return self

    def _load_images(self, src: Any, name: str, mode: Any, shape: Any, frame: Any) -> None:
        mode = {None: "raw" if is_mask(name) else "rgb", "gray": "grey", "l": "grey"}.get(mode and mode.lower(), mode)
        check_names("mode", [mode := str(mode).lower()], MODES)
        files = self._find_files(src, name)
        if files is None:  # they came as arrays, as in a call of a saved pipeline
            if shape is not None:
                self.resize(shape=shape, src=name)
            return
        wanted: Any = [None] * len(self) if shape is None else list(map(tuple, shapes(self, shape, "shape").tolist()))
        read = map_rows(self, lambda row: read_image(files[row], mode, wanted[row], is_mask(name), frame))
        set_component(self, name, stack_items([image for image, _ in read]))
        ratios = np.log([ratio for _, ratio in read])
        paths = [name_of(each) for each in files]
        for other, (other_paths, other_ratios) in self._loaded.items():
            is_across = (abs(ratios) > _NEARLY_EQUAL) & (abs(ratios + other_ratios) < _NEARLY_EQUAL)
            if is_mask(name) != is_mask(other) and len(other_ratios) == len(ratios) and is_across.any():
                row = int(is_across.argmax())
                problem = (
                    f"has {paths[row]} rotated relative to {other_paths[row]}. An EXIF tag may rotate only one of them."
                )
                raise ItemError(problem, row)
        self._loaded = {**self._loaded, name: (paths, ratios)}

    def _find_files(self, src: Any, name: str) -> list[Any] | None:
        index = index_of(self)
        if src is None and isinstance(index, FilesIndex):
            return index.fullpaths
        values = getattr(self, name, None)
        if values is not None and len(values) and all(isinstance(each, bytes) for each in values):
            return list(values)
        if src is None:
            if values is None:
                raise ValueError("There are no files to load. Use a FilesIndex, or give a folder as `src`.")
            return list(values) if all(isinstance(each, str | os.PathLike) for each in values) else None
        files: Any = self._run.read(src, "image files", lambda: _files_by_name(src))
        found = [files.get(each) or files.get(_stem(each)) for each in map(str, index.indices.tolist())]
        for each, paths in zip(index.indices.tolist(), found, strict=True):
            if len(paths or ()) != 1:
                problem = f"several files, {paths}," if paths else "no image file"
                raise FileNotFoundError(f"{src} has {problem} for the id {each!r}.")
        return [paths[0] for paths in found]

    def dump(
        self, dst: str | os.PathLike[str], fmt: str = "image", components: Names = "images", ext: str = "png"
    ) -> Self:
        """Write a file for each image, named by its id.

        Args:
            dst: The folder.
            fmt: `'image'`.
            components: What to write. Several components get a folder each.
            ext: The files' extension, which chooses their format.

        Returns:
            This batch.
        """
        check_names("format", [fmt], ["image"])
        names, suffix, index = as_names(components), f".{ext.lstrip('.').lower()}", index_of(self)
        written: Any = self._run.read(dst, "image names", lambda: _file_stems(index.root))
        sources = [paths for paths, _ in self._loaded.values()]
        sources += [index.fullpaths] if isinstance(index, FilesIndex) else []
        for name in names:
            folder = Path(dst, name if len(names) > 1 else "").expanduser()
            paths = [folder / f"{written[position]}{suffix}" for position in index.positions.tolist()]
            for path, *read in zip(paths, *sources, strict=True):
                if path.exists() and any(path.samefile(each) for each in read if each != IN_MEMORY):
                    raise FileExistsError(f"dump would replace {path}, a file of the dataset. Use another folder.")
            if (earlier := self._dumped.get((folder.resolve(), suffix), name)) != name:
                raise FileExistsError(f"dump would replace the {earlier} in {folder} with {name}. Use another folder.")
            self._dumped = {**self._dumped, (folder.resolve(), suffix): name}
            self._write(images_in(self, name), paths, is_mask(name))
        return self

    def _write(self, images: np.ndarray, paths: list[Path], are_masks: bool) -> None:
        contents = map_rows(self, lambda row: encode_image(images[row], paths[row].suffix, are_masks))
        for path, content in zip(paths, contents, strict=True):
            with atomic_write(path, durable=False) as draft:
                draft.write_bytes(content)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of an image, if all have the same."""
        return tuple(uniform_images(self, "images").shape[1:])

    @action(pure=True)
    def to_array(
        self, dtype: DType = np.float32, channels: str | None = "last", *, src: Names = "images", dst: Names = None
    ) -> Self:
        """Stack the images into one array.

        Args:
            dtype: Its type.
            channels: Where the channels go: `'last'`, `'first'`, or `None` to leave them.
            src: The component to convert, or several.
            dst: Where the results go. By default, `src`.

        Returns:
            This batch.
        """
        check_names("place of the channels", [channels], ["last", "first", None])
        for source, destination in zip(as_names(src), as_names(dst or src), strict=True):
            images = uniform_images(self, source)
            images = images[..., None] if images.ndim == 3 and channels else images
            images = np.moveaxis(images, 3, 1) if channels == "first" else images
            set_component(self, destination, images.astype(dtype, "C", copy=source != destination))
        return self

    @action(pure=True)
    def to_pil(self, mode: str | None = None, *, src: Names = "images", dst: Names = None) -> Self:
        """Make Pillow images, for actions of your own. The built-in actions take them too, and give arrays.

        Args:
            mode: A Pillow mode to convert to, such as `'RGB'`.
            src: The component to convert, or several.
            dst: Where the results go. By default, `src`.

        Returns:
            This batch.
        """
        for source, destination in zip(as_names(src), as_names(dst or src), strict=True):
            images = [as_pillow(each) for each in images_in(self, source)]
            set_component(self, destination, as_objects([each.convert(mode) if mode else each for each in images]))
        return self

    @classmethod
    def _for_display(cls, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: [_thumbnail(each) for each in values] for name, values in rows.items()}

    def show(self, n: int = 16, *, src: str = "images", masks: str | None = "masks", titles: Titles = None) -> Any:
        """Plot the first images.

        Args:
            n: How many.
            src: The component with the images.
            masks: The component with masks to draw over them, if the batch has it.
            titles: A component or a list. By default, the labels or else the ids.

        Returns:
            A matplotlib figure.
        """
        if titles is None:
            labels: Any = getattr(self, "labels", None)
            classes = getattr(self._run.dataset, "classes", None)
            titles = index_of(self).indices if np.ndim(labels) != 1 else labels
            if classes is not None and titles is labels and np.asarray(labels).dtype.kind in "iu":
                titles = [classes[label] for label in titles]
        has_masks = masks is not None and masks != src and getattr(self, masks, None) is not None
        over = list(images_in(self, masks)[:n]) if masks and has_masks else None
        titles = getattr(self, titles) if isinstance(titles, str) else titles
        return plot_images(list(images_in(self, src)[:n]), list(titles[:n]), over)


def _thumbnail(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub" or value.ndim < 2:
        return value
    if value.shape[2:] not in ((), (1,), (3,), (4,)) or min(value.shape[:2]) < MIN_SHOWN:
        return value
    pixels = value[:: -(-max(value.shape[:2]) // _THUMBNAIL), :: -(-max(value.shape[:2]) // _THUMBNAIL)]
    if pixels.dtype != np.uint8 or pixels.max() < 32:  # labels of a mask would all look black
        pixels = np.nan_to_num(pixels.astype(np.float32))
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return Picture(encode_image(pixels, ".png", is_mask=False))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _files_by_name(src: Any) -> Any:
    """The paths of a folder's or an index's images, by each name that an id may use, with or without extension."""
    if isinstance(src, FilesIndex) or not Path(src).expanduser().is_dir():
        named = list((src.root if isinstance(src, FilesIndex) else FilesIndex(path=src)).paths.items())
    else:
        folder = Path(src).expanduser().absolute()
        paths = [Path(each) for each in FilesIndex(path=folder / "**").fullpaths]
        named = [(each.relative_to(folder).as_posix(), str(each)) for each in paths if _stem(each.name) != each.name]
    files: dict[str, list[str]] = {}
    for name, path in named:
        for key in {str(name), _stem(str(name))}:
            files.setdefault(key, []).append(path)
    return files


def _file_stems(root: Any) -> Any:
    """A distinct name inside the folder for each id."""
    names = [str(each) for each in root.indices.tolist()]
    for name in names:
        if (".." in name or name.startswith(("/", "\\")) or ":" in name) and _leaves_folder(PurePath(name)):
            raise ValueError(f"The id {name!r} cannot name a file, since it would lie outside the folder.")
    stems = [_stem(name) for name in names]
    return stems if len(set(stems)) == len(stems) else names


def _leaves_folder(path: PurePath) -> bool:
    return bool(path.anchor) or ".." in path.parts
