"""`explain` with no options on pretrained models, which download from the Hugging Face Hub."""

import numpy as np
import pytest

from benchmarks import faithfulness, pretrained, side_by_side
from examples import explain_next_word, explain_sentiment


def test_distilbert_rests_its_verdict_on_the_word_that_carries_it():
    sentences = {"wonderful": "The film was wonderful.", "terrible": "A terrible way to end it."}
    vocabulary = explain_sentiment.load_vocabulary()
    tokens, mask = explain_sentiment.tokenize(list(sentences.values()), vocabulary)
    explanation = explain_sentiment.explain_verdict(explain_sentiment.load_model(), tokens, mask)

    assert explanation.output.argmax(-1).tolist() == [1, 0]
    relevance = np.asarray(explanation.relevance)
    # The separator is no word, and takes a large share against either verdict.
    strongest = np.arange(2), np.abs(relevance * (tokens != vocabulary.index("[SEP]"))).argmax(-1)
    assert [vocabulary[token] for token in tokens[strongest]] == list(sentences)
    assert np.sign(relevance[strongest]).tolist() == [1, -1]
    assert not relevance[~mask].any()
    # A blow-up is many orders of magnitude, of either sign.
    assert np.abs(relevance).sum() < 2 * np.abs(explanation.start).sum()


@pytest.mark.slow
def test_distilgpt2_rests_its_next_word_on_the_start_of_the_name():
    tokenizer = explain_next_word.load_tokenizer()
    prompts = ["The film was shot in Los", "Last year we moved to Hong"]
    tokens, lengths = explain_next_word.tokenize(prompts, tokenizer)
    model = explain_next_word.load_model()
    explanation = explain_next_word.explain_next_word(model, tokens, lengths)

    assert tokenizer.decode(explanation.output.argmax(-1).tolist()) == " Angeles Kong"
    np.testing.assert_array_equal(explanation.relevance.argmax(-1), lengths - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("resnet18", 4.5), ("distilbert", 3.0), ("distilgpt2", 7.0), ("vit", 4.0)]
)
def test_the_default_is_faithful(name, least):
    ranking = faithfulness.score_default(pretrained.TASKS[name](), references=False)
    assert ranking.scores["explain"].mean() >= least


@pytest.mark.slow
def test_the_vits_map_lies_on_the_photograph_of_its_class():
    assert side_by_side.shares(pretrained.vit_b16()).mean() >= 0.7
