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
    for name, value in {
        "OPENAI_API_KEY": "key",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(tmp_path),
    }.items():
        monkeypatch.setenv(name, value)
    import lm_eval
    from lm_eval.tasks import TaskManager

    data = tmp_path / "questions.jsonl"
    data.write_text(
        "\n".join(
            json.dumps({"question": question, "choices": choices})
            for question, choices in QUESTIONS
        )
    )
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
        scores = [
            score for sample in result["samples"]["facts"] for score in sample["filtered_resps"]
        ]
        return (
            result["results"]["facts"]["acc,none"],
            [greedy for _, greedy in scores],
            [value for value, _ in scores],
        )

    ours = evaluate("local-completions", {"model": REAL, "base_url": f"{url}/v1/completions"})
    theirs = evaluate("hf", {"pretrained": REAL, "dtype": "float32"})
    assert ours[:2] == theirs[:2]
    assert ours[2] == pytest.approx(theirs[2], abs=1e-3)
