"""lm-eval scores a task through the server as it does through Transformers."""

import json

import pytest

from support.checkpoints import REAL

pytestmark = pytest.mark.real

QUESTIONS = [
    ("The capital of Italy is", ["Rome", "Oslo", "a kind of cheese"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "the beach"]),
    ("Two plus two equals", ["four", "nine", "twenty-two"]),
    ("A young cat is called a", ["kitten", "puppy", "calf"]),
    ("The largest planet is", ["Jupiter", "Mars", "Earth"]),
    ("In French, 'summer' is", ["été", "hiver", "pomme"]),
]


def test_local_completions_scores_a_task_as_the_hf_back_end_does(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    import lm_eval
    from lm_eval.tasks import TaskManager

    data = tmp_path / "questions.jsonl"
    lines = [json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS]
    data.write_text("\n".join(lines))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(back_end, arguments):
        manager = TaskManager(include_defaults=False)
        result = lm_eval.simple_evaluate(
            back_end, arguments, tasks=[dict(task)], task_manager=manager, device="cpu"
        )
        samples = result["samples"]["facts"]
        scores = [score for sample in samples for score in sample["filtered_resps"]]
        return {
            "accuracy": result["results"]["facts"]["acc,none"],
            "greedy": [greedy for _, greedy in scores],
            "logprobs": [logprob for logprob, _ in scores],
        }

    ours = evaluate("local-completions", {"model": REAL, "base_url": f"{url}/v1/completions"})
    theirs = evaluate("hf", {"pretrained": REAL, "dtype": "float32"})
    assert ours["accuracy"] == theirs["accuracy"]
    assert ours["greedy"] == theirs["greedy"]
    assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-3)
