"""A language model reads the texts of a table or of JSON, wherever it takes a file, and not their brackets."""

import json
import shutil

import pytest

import inlay
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.decoders.corpus import calibration_sequences, passages_of, read_prompts
from tests.support.language_models import CONTEXT

TEXTS = ['The first, "quoted", text is here.', "And a second one follows it closely."]
LINES = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(TEXTS))
FILES = {
    "texts.jsonl": LINES,
    "lines.txt": LINES,
    "texts.json": json.dumps(TEXTS, indent=2),
    "texts.csv": f'id,text\r\n1,"The first, ""quoted"", text is here."\r\n2,{TEXTS[1]}\r\n',
    "texts.tsv": "Text\tlabel\n" + "".join(f"{text}\t1\n" for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_calibration_verification_and_prompts_get_the_texts(name, model, tmp_path):
    path = tmp_path / name
    path.write_bytes(FILES[name].encode("utf-8-sig"))
    tokenizer = Tokenizer.from_model(model)
    assert read_prompts(path) == {"": TEXTS}
    assert [bytes(tokens).decode() for tokens in calibration_sequences(path, tokenizer, CONTEXT)] == TEXTS
    passages = passages_of(path, tokenizer, CONTEXT, 999)
    assert [bytes([*passage.tokens, passage.following[-1]]).decode() for passage in passages] == TEXTS


def test_verify_scores_as_many_tokens_as_the_texts_have(built, tmp_path):
    (tmp_path / "texts.jsonl").write_text(LINES)
    bundle = shutil.copytree(built.output, tmp_path / "bundle")
    assert inlay.verify(bundle, text=tmp_path / "texts.jsonl").tokens == sum(len(text) - 1 for text in TEXTS)
    assert inlay.verify(bundle, text=tmp_path / "texts.jsonl", tokens=40).tokens == 40


@pytest.mark.parametrize(
    ("content", "message"), [("prompt,completion\na,b\n", 'column "completion"'), ("a,b\nc,d\n", "no header")]
)
def test_a_table_that_is_not_one_column_of_texts_is_refused(content, message, tmp_path):
    (tmp_path / "chats.csv").write_text(content)
    with pytest.raises(inlay.InputError, match=message):
        read_prompts(tmp_path / "chats.csv")
