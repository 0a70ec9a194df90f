"""The results file of a bulk run, as a rerun reads it, goes on with it and sorts it."""

import json

from tests.fuzz.odd_values import change_json, json_object
from tests.fuzz.target import Target
from treadle.cli.bulk import _BulkFormat
from treadle.cli.request_file import Line
from treadle.cli.results_file import ResultsFile
from treadle.errors import ConfigError


class BulkResults(Target):
    sources = ("cli/results_file.py",)
    guides = ("cli/bulk.py",)
    max_bytes = 1024

    def _open(self):
        return ResultsFile(self.folder / "results.jsonl", _BulkFormat(), {})

    def seeds(self):
        results = {3: {"text": "é", "finish_reason": "stop"}, 1: {"error": "no"}, 2: {"finish_reason": "length"}}
        whole = "".join(self._open().format(Line(number, "{}"), each, "c") for number, each in results.items()).encode()
        return [whole, whole[:-1], whole[:-20], whole.replace(b'"2:', b'"1:').replace(b':c"', b'"')]

    def mutate(self, data, random):
        lines = data.split(b"\n")
        index = random.randrange(len(lines))
        if random.random() < 0.5 or not (result := json_object(lines[index])):
            return None
        change_json(random, self.words, result)
        lines[index] = json.dumps(result).encode()
        return b"\n".join(lines)

    def run(self, data):
        path = self.write("results.jsonl", data)
        try:
            results = self._open()
        except ConfigError:
            assert path.read_bytes() == data, "a file that was refused has been changed"
            raise
        number = max(results.finished, default=0) + 1
        with results.open() as file:
            file.write(results.format(Line(number, "{}"), {"finish_reason": "stop"}, "c"))
        results.sort()
        try:
            finished = self._open().finished
        except ConfigError as error:
            raise AssertionError("a rerun has spoilt the file") from error
        assert finished.keys() == {*results.finished, number}, "a result was lost"
        assert all(finished[each] == results.finished[each] for each in results.finished), "a result has changed"
