"""Inlay's own reading of texts, beside that of the library which the models come from."""

from inlay.models.tokenizer.encoder import EncoderTokenizer
from tests.support import published_models as models
from tests.support.text_models import tokenizer_of


def test_texts_and_pairs_are_cut_as_transformers_cuts_them():
    library = models.tokenizer()
    ours = EncoderTokenizer(library.backend_tokenizer.to_str(), "it")
    texts = ["the " * count + "film" for count in (0, 2, 5, 6, 20)]
    for longest in (12, 13):
        for item in [(text,) for text in texts] + [(first, second) for first in texts for second in texts]:
            expected = library(*item, truncation=True, max_length=longest, return_token_type_ids=True)
            tokens = ours.encode(item, longest)
            assert (tokens.ids, tokens.type_ids) == (expected["input_ids"], expected["token_type_ids"]), item
            assert tokens.is_cut == (len(library(*item)["input_ids"]) > longest)


def test_words_are_found_where_transformers_has_them():
    library = models.tokenizer()
    text = "  Paris's  rivers (U.S.)\twere  naïve, 東京 x2!"
    encoding = library(text, add_special_tokens=False)
    expected = {
        encoding.word_ids().index(word): tuple(encoding.word_to_chars(word)) for word in set(encoding.word_ids())
    }
    ours = EncoderTokenizer(library.backend_tokenizer.to_str(), "it")
    assert ours.words(text, 100) == expected
    assert ours.words(text, 4) == {token: span for token, span in expected.items() if token < 4}


def test_a_word_after_an_empty_line_has_its_own_first_token():
    library = tokenizer_of("byte-level BPE")
    text = "the\n\nthe"
    assert library.encode(text, add_special_tokens=False).tokens == ["Ġ", "the", "Ċ", "Ċ", "the"]
    assert EncoderTokenizer(library.to_str(), "it").words(text, 100) == {0: (0, 3), 4: (5, 8)}


def test_a_word_covers_all_the_characters_of_its_unknown_token():
    library = tokenizer_of("WordPiece")
    text = "😀paris film"
    assert library.encode(text, add_special_tokens=False).tokens == ["[UNK]", "film"]
    assert EncoderTokenizer(library.to_str(), "it").words(text, 100) == {0: (0, 6), 1: (7, 11)}
