"""`explain` with no options on pretrained models, which download from the Hugging Face Hub."""

import numpy as np
import pytest
from flax import nnx

from benchmarks import faithfulness, pretrained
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
    logit = faithfulness.PredictedLogit(pretrained.TASKS[name]())
    assert faithfulness.faithfulness(logit, faithfulness.relevance(logit)).mean() >= least


def test_the_benchmark_scores_a_sum_of_parts_as_by_hand():
    """Of the parts 1 to 10, the k largest exceed the k smallest by k(10 − k)."""
    x = np.float32([[3, 1, 4, 10, 5, 9, 2, 6, 8, 7, 100]])
    task = pretrained.Task(
        nnx.Sequential(lambda x: x.sum(-1, keepdims=True)),
        inputs=(x,),
        removable=x < 100,
        run_scaled=lambda model, scales, x: model(scales * x),
    )
    logit = faithfulness.PredictedLogit(task)
    best = np.mean([k * (10 - k) for k in (1, 3, 5, 7, 9)])
    for method in (faithfulness.gradient_times_input, faithfulness.integrated_gradients):
        np.testing.assert_allclose(method(logit)[task.removable], x[task.removable])
    np.testing.assert_allclose(faithfulness.faithfulness(logit, x), [best], rtol=1e-6)
    np.testing.assert_allclose(faithfulness.faithfulness(logit, -x), [-best], rtol=1e-6)
