import pickle

import pytest

from batchflow_lite import B, Dataset, FilesIndex


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_ids_are_sorted_names_without_litter(tmp_path):
    touch(tmp_path, "b.png", "a.x.png", ".DS_Store", "._a.png", "Thumbs.db", "sub/c.png")
    for path in (tmp_path / "*", str(tmp_path / "*.png"), tmp_path, [tmp_path / "b.png", tmp_path / "*.png"]):
        assert FilesIndex(path=path).indices.tolist() == ["a.x.png", "b.png"]
    assert FilesIndex(path=tmp_path / "**" / "*.png", no_ext=True).indices.tolist() == ["a.x", "b", "c"]
    assert FilesIndex(path=tmp_path / "*", dirs=True).paths == {"sub": str(tmp_path / "sub")}


def test_equal_names_get_distinct_ids(tmp_path):
    touch(tmp_path, "dog/1.png", "cat/1.png", "cat/1.jpg")
    assert FilesIndex(path=tmp_path / "*/*.png", no_ext=True).indices.tolist() == ["cat/1", "dog/1"]
    with pytest.raises(ValueError, match="have the same id"):
        FilesIndex(path=tmp_path / "*/*", no_ext=True)


def test_no_match_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file matches .*\*.jpg"):
        FilesIndex(path=[touch(tmp_path, "a.png") / "*.png", tmp_path / "*.jpg"])


def test_paths_survive_splits_sums_pickles_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "set [1]/a", "set [1]/b", "other/c"))
    index = (FilesIndex(path="set [1]/*") + FilesIndex(path="other")).split(0.6)
    monkeypatch.chdir("other")
    expected = {name[-1]: str(tmp_path / name) for name in ("set [1]/a", "set [1]/b", "other/c")}
    assert index.train.paths | index.test.paths == expected
    batch = pickle.loads(pickle.dumps(Dataset(index).create_batch(["c", "a"])))
    assert batch.index.get_fullpath("a") == expected["a"]


def test_a_class_missing_from_the_test_set_changes_no_label(tmp_path):
    touch(
        tmp_path, "train/ant/1.png", "train/bee/1.JPG", "train/cat/deep/1.png", "train/cat/notes.txt", "test/cat/1.png"
    )
    whole, test = Dataset.from_folders(tmp_path), Dataset.from_folders(tmp_path / "test")
    assert whole.classes == test.classes == ["ant", "bee", "cat"]
    assert whole.train.p.collect(B.labels).tolist() == [0, 1, 2]
    assert whole.test.p.collect(B.labels).tolist() == test.p.collect(B.labels).tolist() == [2]
    assert Dataset.from_folders(tmp_path / "test", classes=["cat", "ant"]).p.collect(B.labels).tolist() == [0]
    with pytest.raises(ValueError, match="Unknown class folder 'cat'"):
        Dataset.from_folders(tmp_path / "test", classes=["ant"])


def test_class_names_that_are_numbers_or_a_train(tmp_path):
    touch(tmp_path, "a/2/x.wav", "a/10/x.wav", "b/bus/x.png", "b/train/x.png")
    assert Dataset.from_folders(tmp_path / "a", pattern="*.wav").classes == ["2", "10"]
    assert Dataset.from_folders(tmp_path / "b").classes == ["bus", "train"]
    with pytest.raises(FileNotFoundError, match="no class folders with files"):
        Dataset.from_folders(tmp_path / "a")
