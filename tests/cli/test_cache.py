"""`treadle cache`"""

import shutil

from tests.support import generate_one, greedy, ids_prompt, random_ids, wait_until
from treadle import LLM


def test_clearing_takes_only_our_files_and_harms_no_running_engine(treadle, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(own := tmp_path / "own"))
    flags = "--prefix-cache-dir", own

    def counts():
        return {each["name"]: each["files"] for each in treadle("cache", *flags, "--json")}

    assert treadle("cache", "clear").out == "cleared 0 B of packed weights and file hashes\n"
    assert not own.exists()
    # The worst place for a model.
    model = shutil.copytree(tiny_folder, own / "weights")
    options = {"quantization": "q4", "calibration": "none", "num_threads": 1}
    LLM(model, **options)
    wait_until(lambda: list(model.glob("*.packed")))
    llm = LLM(model, prefix_cache_dir=own, **options)
    first, second = ids_prompt(random_ids(70)), ids_prompt(random_ids(70, seed=1))
    expected = generate_one(llm, first, greedy(4, logprobs=1)).outputs
    wait_until(lambda: counts() == {"packed weights": 1, "file hashes": 1, "prefixes": 4})
    shown = treadle("cache", "--json")[0]
    assert (shown["folder"], shown["size_bytes"]) == (str(model), next(model.glob("*.packed")).stat().st_size)
    assert str(model) in treadle("cache").out

    others = [folder / "notes.packed" for folder in own.iterdir()]
    being_written = model / f"{'a' * 64}-0.{'b' * 16}.partial"
    for path in [*others, being_written]:
        path.write_text("keep")
    assert treadle("cache", "clear").status == 0
    assert counts() == {"packed weights": 1, "file hashes": 0, "prefixes": 4}
    assert treadle("cache", "clear", *flags).status == 0
    assert counts()["prefixes"] == 0
    assert all(
        path.exists() for path in [*others, being_written, *(model / each.name for each in tiny_folder.iterdir())]
    )

    assert generate_one(llm, first, greedy(4, logprobs=1)).outputs == expected
    generate_one(llm, second, greedy(4))
    wait_until(lambda: counts()["prefixes"] >= 4)


def test_mistakes_clear_nothing(treadle, tmp_path):
    assert "'clean' is not one of" in treadle("cache", "clean").err
    assert "there is no folder" in treadle("cache", "clear", "--prefix-cache-dir", tmp_path / "absent").err
