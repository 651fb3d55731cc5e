"""A file of text as samples, through the model's tokenizer."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.decoder import cache_of, empty_cache, typed_feed
from pipeline.data.folder import evenly_spread
from pipeline.data.labels import Labels, class_names, class_of, doubtful
from pipeline.data.side_files import load_tokenizer, settings
from pipeline.data.stream import Batch, Feed, Inputs, SampleStream
from pipeline.data.tables import Row, column_key, read_rows
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import CONFIG, TextFile
from pipeline.util.text import some_quoted

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

_TOKENS, _MASK = "input_ids", "attention_mask"
_USUAL_LENGTH = 512


class TextStream(SampleStream):
    """A decoder gets each text whole, with an empty cache."""

    def __init__(self, data: TextFile, inputs: Inputs) -> None:
        self._data, self._inputs, self._fixed = data, inputs.declared, inputs.fixed
        unfed = inputs.unfed
        self._tokens = unfed[0] if len(unfed) == 1 else _TOKENS
        shape = inputs.shapes.get(self._tokens, ())
        if len(shape := [None, None] if shape is None else shape) != 2:
            raise BuildError(
                f'{data} feeds "{_TOKENS}" of shape [batch, tokens], and the model takes {some_quoted(unfed)}',
                fix="keep the exporter's names for the inputs, or use an .npz of samples",
            )
        self._batch, self._length = (size if isinstance(size, int) else None for size in shape)
        config = settings(data, CONFIG)
        limits = (config.get(key) for key in ("max_position_embeddings", "n_positions"))  # -1 means none
        usual = min([_USUAL_LENGTH, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])
        self._most = min(filter(None, [self._length, data.max_length]), default=usual)
        self._pad = config["pad_token_id"] if isinstance(config.get("pad_token_id"), int) else 0
        load_tokenizer(data)
        lines, labels = self._survey()
        chosen = evenly_spread(len(lines), data.limit)
        self._lines = [lines[index] for index in chosen]
        per_feed = self._batch or (inputs.batch if _MASK in unfed and not inputs.fixed else 1)
        super().__init__(str(data), len(chosen), None if labels.values is None else labels.values[chosen], per_feed)
        self.labels_problem = labels.problem

    def _rows(self) -> Iterator[Row]:
        return read_rows(self._data.path, [self._data.column])

    def _survey(self) -> tuple[list[int], Labels]:
        """The line of each sample, and the labels."""
        data, names = self._data, class_names(self._data)
        column, label_column = column_key(data.column), column_key(data.label_column)
        lines, values, columns, bad = [], [], set[str](), None
        for row in self._rows():
            if not row.cells[column]:
                where = f"{data.path}, line {row.line}"
                raise BuildError(f'the row has no "{data.column}"', where=where, fix="fill it in, or remove the row")
            lines.append(row.line)
            columns.update(filter(None, row.cells))
            values.append(class_of(row.cells.get(label_column, ""), names))
            bad = bad or (row if values[-1] is None else None)
        if not lines:
            raise BuildError(f"{data.path} holds no text", where=data.where, fix="put a sample on each line")
        if not data.labels or (columns == {column} and "label_column" not in data.given):
            return lines, Labels()
        if label_column not in columns:
            what = f'{data.path} has no column "{data.label_column}", only {some_quoted(sorted(columns))}'
            return lines, doubtful(data, what, 'name the one with the labels, with label_column = "..."')
        if bad:
            what = f'line {bad.line} of {data.path} has the label "{bad.cells.get(label_column, "")[:40]}"'
            known = f"one of {some_quoted(names)}" if names else "list the model's config.json, to use its names"
            return lines, doubtful(data, f"{what}, which is no class", f"write the class's number, or {known}")
        return lines, Labels(np.array(values, np.int64))

    def read(self) -> Iterator[Batch]:
        tokenizer, rows, file = load_tokenizer(self._data), self._rows(), os.path.basename(self._data.path)
        for group in self._groups():
            lines = [self._lines[index] for index in group]
            texts = [
                next(row for row in rows if row.line == line).cells[column_key(self._data.column)] for line in lines
            ]
            count = self._batch or len(texts)
            feed = self._feed(tokenizer, [texts[row % len(texts)] for row in range(count)])
            yield Batch(feed, [f"{file}, line {line}" for line in lines], self._labels_of(group), count, group)

    def _feed(self, tokenizer: "CompiledTokenizer", texts: Sequence[str]) -> Feed:
        from tokenizers import Truncation

        encoded = [tokenizer.encode(text, padding=None, truncation=Truncation(self._most)) for text in texts]
        length = self._length or max(len(each.ids) for each in encoded)
        ids, mask, types = (np.full((len(texts), length), fill) for fill in (self._pad, 0, 0))
        for row, each in enumerate(encoded):
            end = len(each.ids)
            ids[row, :end], mask[row, :end], types[row, :end] = each.ids, 1, each.type_ids
        known: dict[str, Any] = {
            self._tokens: ids,
            _MASK: mask,
            "token_type_ids": types,
            "position_ids": np.tile(np.arange(length), (len(texts), 1)),
            "cache_position": np.arange(length),
            "use_cache_branch": [False],
        }
        cache = [name for name in cache_of(self._inputs) if name not in self._fixed]
        known |= {name: empty_cache(self._inputs[name], len(texts)) for name in cache}
        # What verify.values gives a mask has a guessed size, and the text says better.
        return typed_feed({**self._fixed, **known}, self._inputs)

    def token_ids(self, batch: Batch) -> Iterator[list[int]]:
        """Of each sample in the batch, without padding."""
        ids = batch.feed[self._tokens]
        mask = batch.feed.get(_MASK, np.ones_like(ids))
        return (ids[row][mask[row] > 0].tolist() for row in range(len(batch.names)))
