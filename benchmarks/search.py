"""Times `grounding.search` over an index of random embeddings, with the model loaded.

python benchmarks/search.py MODEL --rows 1000000
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import grounding
from grounding.inference.index_folder import create_index, open_index
from grounding_datasets.common.progress import chunks
from grounding_datasets.photos import Photo
from grounding_eval.retrieval import unit_length

QUERIES = [
    f"{number} dogs run across a {place}" for number in range(2, 7) for place in ("beach", "snowy field", "road")
]


def milliseconds(action) -> str:
    times = []
    for query in QUERIES:
        start = time.perf_counter()
        action(query)
        times.append(1000 * (time.perf_counter() - start))
    return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    model, rng = grounding.load(options.model), np.random.default_rng(0)
    width = model.encode_text("a").shape[1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "index")
        create_index(folder, {"model": model.name, "weights": model.digest, "width": width})
        with open_index(folder) as stored:
            for rows in chunks(range(options.rows), 50_000):
                embeddings = unit_length(rng.random((len(rows), width), np.float32) - 0.5)
                stored.add([Photo(f"/photos/{row}.jpg") for row in rows], [""] * len(rows), embeddings)
        print(
            f"Search, {options.rows:,} x {width}:",
            milliseconds(lambda text: grounding.search(folder, text, model=model)),
        )
        print("Of which embedding the query:", milliseconds(model.encode_text))


if __name__ == "__main__":
    main()
