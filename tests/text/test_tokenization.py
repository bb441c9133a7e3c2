import itertools
from collections import Counter

import numpy as np
import pytest
import tokenizers
from sklearn.feature_extraction.text import CountVectorizer

import batchflow_lite as bf
from batchflow_lite import B, C, Dataset, Pipeline
from batchflow_lite.text.subwords import learn_subwords

RANDOM = np.random.default_rng(0)
WORDS = ["".join(RANDOM.choice(list("abcdE"), RANDOM.integers(2, 7))) for _ in range(150)]
TEXTS = [" ".join(RANDOM.choice(WORDS, RANDOM.integers(1, 12))) for _ in range(100)]
METHODS = ["word", "character", "subword"]


def fitted(texts, *args, **options):
    return Pipeline().tokenize("text", *args, dst="ids", **options).fit(Dataset.from_arrays(text=texts), batch_size=16)


def tokens(pipeline, text):
    vocabulary = pipeline.get_statistics("ids")["vocabulary"]
    return [vocabulary[number] for number in pipeline(text=[text]).ids[0]]


@pytest.mark.parametrize(("method", "analyzer"), [("word", "word"), ("character", "char")])
@pytest.mark.parametrize("lowercase", [True, False])
def test_tokens_equal_scikit_learns(method, analyzer, lowercase):
    steps = fitted(TEXTS[:50], method, lowercase=lowercase)
    reference = CountVectorizer(analyzer=analyzer, lowercase=lowercase).fit(TEXTS[:50])
    for text in TEXTS[50:]:
        expected = [each if each in reference.vocabulary_ else "[UNK]" for each in reference.build_analyzer()(text)]
        assert tokens(steps, text) == expected


def test_the_most_frequent_words_are_kept():
    texts = ["c b b a a a", "d d"]
    assert fitted(texts, vocabulary_size=4).get_statistics("ids")["vocabulary"] == ["[PAD]", "[UNK]", "a", "b"]
    assert fitted(texts, min_count=2).get_statistics("ids")["vocabulary"][2:] == ["a", "b", "d"]


def test_words_of_any_script_and_emoji():
    family, flag = "👨\u200d👩\u200d👧", "🇳🇴"
    text = f"Don't{family}{flag}{flag} नमस्ते 你好cafe\u0301 ΟΔΟΣ [PAD] 👍🏽!"
    expected = ["don't", family, flag, flag, "नमस्ते", "你", "好", "café", "οδοσ", "[", "pad", "]", "👍🏽", "!"]
    assert tokens(fitted([text]), text) == expected


@pytest.mark.parametrize("method", METHODS)
def test_empty_missing_and_odd_values(method):
    steps = fitted(["12 é", None], method)
    values = np.array(["", None, np.nan, "☃", "\ud83d", 12, 12.0, "12", "é".encode(), "é"], object)
    ids = [each.tolist() for each in steps(text=values).ids]
    assert ids[:5] == [[1]] * 5
    assert ids[5] == ids[6] == ids[7] != [1]
    assert ids[8] == ids[9] != [1]


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_tokenizer_needs_no_trust_and_is_undone_by_its_inverse(method, tmp_path):
    size = 200 if method == "word" else 40
    steps = Pipeline(config={"size": size}).tokenize("text", method, vocabulary_size=C("size"), dst="ids")
    steps = steps.pad_sequences("ids").fit(Dataset.from_arrays(text=TEXTS))
    bf.save(steps, tmp_path / "saved")
    ids = bf.load(tmp_path / "saved")(text=TEXTS).ids
    assert ids.max() < size
    assert steps.inverse()(ids=ids).text.tolist() == [each.lower() for each in TEXTS]
    assert steps.inverse()(ids=np.eye(size)[ids[:1]]).text[0] == TEXTS[0].lower()


def test_merges_equal_those_of_a_plain_recount():
    counts = Counter(" ".join(TEXTS).split())
    _, merges = learn_subwords(counts, 120, 1)
    words = {" ".join([word[0], *(f"##{each}" for each in word[1:])]): count for word, count in counts.items()}
    assert len(merges) > 100
    for first, second in merges:
        pairs = Counter(pair for word, count in words.items() for pair in [*itertools.pairwise(word.split())] * count)
        assert (first, second) == min(pairs, key=lambda pair: (-pairs[pair], pair))
        old, new = f" {first}  {second} ", f" {first}{second[2:]} "
        words = {f" {'  '.join(word.split())} ".replace(old, new): count for word, count in words.items()}


def test_workers_give_the_same_ids():
    steps = Dataset.from_arrays(text=TEXTS) >> fitted(TEXTS, "subword").pad_sequences("ids", 8)
    np.testing.assert_array_equal(steps.collect(B.ids, 16, prefetch=1, target="processes"), steps.collect(B.ids))


def pretrained(folder, vocabulary):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer, tokenizer.truncation = tokenizers.pre_tokenizers.Whitespace(), tokenizers.Truncation(1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Pipeline().tokenize("text", pretrained=folder, dst="ids")


def test_a_pretrained_tokenizer_is_kept_by_fit_saved_whole_and_padded_with_its_own_token(tmp_path):
    steps = pretrained(tmp_path, {"yes": 0, "<pad>": 1, "?": 2}).pad_sequences("ids", 3)
    (tmp_path / "tokenizer.json").unlink()
    bf.save(steps.fit(Dataset.from_arrays(text=TEXTS)), tmp_path / "saved")
    assert bf.load(tmp_path / "saved")(text=["yes no", ""]).ids.tolist() == [[0, 2, 1], [1, 1, 1]]


def test_a_tokenizer_with_no_padding_token_needs_a_mask(tmp_path):
    steps = pretrained(tmp_path, {"yes": 0, "?": 1})
    with pytest.raises(ValueError, match="no padding token"):
        steps.pad_sequences("ids")(text="yes")
    assert steps.pad_sequences("ids", 2, mask="mask")(text="yes").mask.tolist() == [[True, False]]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'word'"):
        fitted(TEXTS, "words")
    with pytest.raises(ValueError, match="`vocabulary_size` of at least 3"):
        fitted(TEXTS, vocabulary_size=2)
    with pytest.raises(ValueError, match="no text to learn from"):
        fitted(["", None])
    with pytest.raises(ValueError, match="id 0 has .* not text"):
        fitted([["a", "b"], ["c"]])
    with pytest.raises(TypeError, match="takes no `lowercase`"):
        Pipeline().tokenize("text", pretrained=tmp_path, lowercase=False)
    with pytest.raises(FileNotFoundError):
        Pipeline().tokenize("text", pretrained=tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="as a tokenizer"):
        Pipeline().tokenize("text", pretrained=tmp_path)


@pytest.mark.parametrize("side", ["post", "pre"])
def test_truncation_keeps_the_special_tokens(side, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({each: n for n, each in enumerate("_[]?bcd")}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing([{"ids": [1]}, {"seq": "A"}, {"ids": [2]}])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    steps = Pipeline().tokenize("text", pretrained=tmp_path, dst="ids")
    ids = steps.pad_sequences("ids", maxlen=4, truncating=side, value=0)(text=["b c d", "b", "d c b b"]).ids
    kept = {"post": ([4, 5], [6, 5]), "pre": ([5, 6], [4, 4])}[side]
    assert ids.tolist() == [[1, *kept[0], 2], [1, 4, 2, 0], [1, *kept[1], 2]]
    with pytest.raises(ValueError, match="no room for text"):
        steps.pad_sequences("ids", maxlen=2, value=0)(text="b")
