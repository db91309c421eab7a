"""Exports a model, and keeps the file only if onnxruntime gives the answers of ``transform``."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa

from data_loaders import Preprocessing, Transformation
from data_loaders.decode.ragged import is_mask
from data_loaders.decode.rows import take
from data_loaders.decode.sequences import ShapeSequences
from data_loaders.decode.structs import FlattenStructs
from horovod_spark_ext.scoring.onnx_export.columns import add_columns
from horovod_spark_ext.scoring.onnx_export.features import Features
from horovod_spark_ext.scoring.onnx_export.graph import Graph
from horovod_spark_ext.scoring.task import Scoring
from horovod_spark_ext.training.classes import EncodeLabel

_KNOWN_STEPS = (Preprocessing, ShapeSequences, FlattenStructs, EncodeLabel)
# Tracing one number of rows and checking others shows a batch size that is built in.
_TRACED_ROWS, _CHECKED_ROWS = 5, (1, 7)
_ADVICE = (
    "The network must take any number of rows, and treat each by itself. Take their number from "
    "x.shape[0], and branch on values with `where`, not with `if`. predict scores any model without Spark."
)


def export(
    scoring: Scoring, arrays: Sequence[pa.Array], to: str | os.PathLike[str], *, overwrite: bool
) -> None:
    """Write the graph to a file. ``arrays`` are the example's columns, as ``scoring`` takes them."""
    if (path := Path(to)).exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    _check_steps(scoring)
    scorer = replace(scoring.scorer, use_gpu=False).shared()
    rows, whole = next(scoring.batches(arrays), (None, {}))
    if rows is None:
        raise ValueError("export_onnx needs an example with a row that the model scores, and got none.")
    batch = {name: each for name, each in whole.items() if name in scorer.features or is_mask(each)}
    features, raw = Features(scoring), zip(scoring.columns, arrays, strict=True)
    inputs = features.inputs(batch, {name: cells.take(rows) for name, cells in raw})
    every = np.arange(len(rows))
    scorer.predict(batch)  # Its own error says why a network does not take the example.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        file = Path(folder, "model.onnx")
        try:
            scorer.export_onnx(take(batch, np.resize(every, _TRACED_ROWS)), file)
        except ImportError:
            raise
        except Exception as error:
            raise ValueError(
                f"The framework cannot export this network, as shown above. {_ADVICE}"
            ) from error
        if sum(each.stat().st_size for each in Path(folder).iterdir()) > onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError("The network takes over 2 GB, which one ONNX file cannot hold. Use predict.")
        graph = Graph(onnx.load(file))
        outputs = graph.network(features.add(graph, inputs, list(batch)))
        columns = add_columns(graph, outputs, scoring, scorer, batch)
        file.write_bytes(graph.serialized())
        session = None
        for chosen in (every, *(np.resize(every, count) for count in _CHECKED_ROWS)):
            try:
                session = session or onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
                results = session.run(None, take(inputs, chosen))
            except Exception as error:
                raise ValueError(f"onnxruntime cannot run the exported model: {error}\n{_ADVICE}") from error
            for column, found in zip(columns, results, strict=True):
                if not column.agrees(found, chosen):
                    raise ValueError(
                        f"In a batch of {len(chosen)}, onnxruntime gives other values for {column.name!r} "
                        f"than transform, so no file was written. {_ADVICE}"
                    )
        file.replace(path)


def _check_steps(scoring: Scoring) -> None:
    """Refuse preprocessing that the graph would leave out."""
    steps = scoring.transformation or Transformation()
    if steps.row_fn or steps.batch_fn or steps.edit_fields:
        raise ValueError(
            "The model runs a transformation, and an ONNX file cannot hold Python. Move it into the network, "
            "or call setApplyTransformations(False) and give the file, and export_onnx, transformed rows."
        )
    if not all(isinstance(each, _KNOWN_STEPS) for each in (*steps.before, *steps.after)):
        raise ValueError(
            "An ONNX file cannot hold the model's tokenizer. Call save_pretrained, and export that folder "
            "with Hugging Face's own tools."
        )
    if hashed := [name for name in scoring.options.hash_cols if name in scoring.features]:
        raise ValueError(
            f"The columns {hashed} are in hash_cols or shared_vocabularies, and ONNX lacks their hash "
            "function. Use categorical_cols, or serve the model with predict."
        )
    for name, form in scoring.options.forms.items():
        if name in scoring.features and form.length is None:
            raise ValueError(
                f"Column {name!r} varies in length, and an exported model takes one length. Give it a number "
                f"in pad_to, and a mask if the network takes one: setPadTo({{{name!r}: 64}})"
                f".setMaskCols([{name!r}])."
            )
