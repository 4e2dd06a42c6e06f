#include "run.h"

static Status add_batch(Run *run, Shards *shards, Column *columns, Tensor *tensors) {
    Batch batch = {.numbers = run->numbers + run->done * run->rows, .rows = run->rows,
                   .requests = run->requests, .columns = columns,
                   .column_count = run->column_count};
    Buffer numbers = {0};
    Status status = batch_read(&batch, shards);
    if (status == OK && !buffer_append(&numbers, batch.numbers, 8 * batch.rows)) status = NO_MEMORY;
    size_t count = 0;
    tensors[count++] = (Tensor){run->names[0], 'q', 0, &numbers};
    for (size_t i = 0; status == OK && i < run->column_count; i++) {
        Column *column = &columns[i];
        if (!column_finish(column, &run->requests[i], run->compact)) status = NO_MEMORY;
        for (int part = 0; part < COLUMN_PARTS; part++)
            if (column->codes[part])
                tensors[count++] = (Tensor){run->names[1 + i * COLUMN_PARTS + part],
                                            column->codes[part], part ? 0 : column->padded_size,
                                            column_part(column, part)};
    }
    if (status == OK && !frame_encode(&run->pieces, run->metadata[run->done], tensors, count))
        status = NO_MEMORY;
    for (size_t i = 0; i < run->column_count; i++) column_free(&columns[i]);
    buffer_free(&numbers);
    return status;
}

Status run_build(Run *run, Shards *shards) {
    Column *columns = calloc(run->column_count + 1, sizeof(Column));
    Tensor *tensors = calloc(run->column_count * COLUMN_PARTS + 1, sizeof(Tensor));
    Status status = columns && tensors ? OK : NO_MEMORY;
    while (status == OK && run->done < run->batches)
        if ((status = add_batch(run, shards, columns, tensors)) == OK) run->done++;
    free(columns);
    free(tensors);
    return pieces_finish(&run->pieces) ? status : NO_MEMORY;
}
