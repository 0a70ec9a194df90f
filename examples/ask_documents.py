"""Answers a question from a folder of .md and .txt files: it embeds, reranks, and then generates.

python examples/ask_documents.py FOLDER QUESTION [MODEL]
"""

import re
import sys
import textwrap
from pathlib import Path

import numpy as np

from treadle import LLM, SamplingParams

# About 100 tokens, well within the 256 that the embedder reads.
PASSAGE_CHARACTERS = 400
# A row of a table, or lines up to a blank one.
PARAGRAPH = re.compile(r"\|.*\n?|(.*\S.*\n?)+")
NUM_CANDIDATES = 20
NUM_SOURCES = 3


def read_passages(folder):
    """Yields (source, text) for each paragraph, or for each part of a long one."""
    for path in sorted(filter(Path.is_file, [*folder.rglob("*.md"), *folder.rglob("*.txt")])):
        document = path.read_text(encoding="utf-8-sig", errors="replace")
        heading = ""
        for paragraph in PARAGRAPH.finditer(document):
            if re.fullmatch(r"#+ .*\n?", paragraph[0]):
                heading = paragraph[0].strip("# \n") + ": "
                continue
            line = document.count("\n", 0, paragraph.start()) + 1
            if re.search(r"\w", paragraph[0]):
                for part in textwrap.wrap(paragraph[0], PASSAGE_CHARACTERS):
                    yield f"{path.relative_to(folder)}:{line}", heading + part


if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
folder, question = Path(sys.argv[1]), sys.argv[2]
passages = list(read_passages(folder))
if not passages:
    sys.exit(f"{folder} has no text in .md or .txt files")

# The embedder is quick, and finds candidates. Its vectors have a length of 1, so their products are cosines.
embedder = LLM("sentence-transformers/all-MiniLM-L6-v2", quantization="q8")
results = embedder.embed([question, *(text for _, text in passages)])
vectors = np.array([result.outputs.embedding for result in results])
cosines = vectors[1:] @ vectors[0]
candidates = [passages[index] for index in np.argsort(-cosines)[:NUM_CANDIDATES]]

# The reranker reads each candidate together with the question, which is slower and judges better.
reranker = LLM("cross-encoder/ms-marco-MiniLM-L6-v2", quantization="q8")
scores = np.array([result.outputs.score for result in reranker.score(question, [text for _, text in candidates])])
best = [candidates[index] for index in np.argsort(-scores)[:NUM_SOURCES]]

writer = LLM(sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8")
context = "\n\n".join(text for _, text in best)
chat = [{"role": "user", "content": f"{context}\n\nAnswer briefly, from the text above: {question}"}]
(answer,) = writer.chat(chat, SamplingParams(temperature=0, max_tokens=200))
print(answer.outputs[0].text)
print("Sources:", ", ".join(dict.fromkeys(source for source, _ in best)))
