/* ---- Checkpoints: a header, then sections that each start with a tag and a size, then a CRC-32 ---- */

typedef struct {
    uint32_t magic, version, identity, sequence, length;
} Header;

/* One pass over a slot. After a callback has failed, no further callback runs. */
typedef struct {
    const ${name}_storage *storage;
    int slot, failed;
    uint32_t offset, checksum;
} Stream;

INLINE void open_slot(Stream *stream, int slot) { stream->slot = slot, stream->offset = 0, stream->checksum = 0; }

NOINLINE void read_stream(Stream *stream, void *data, uint32_t size) {
    for (BytePtr bytes = (BytePtr)data; size && !stream->failed;) {
        uint32_t part = size < ${NAME}_CHUNK_BYTES ? size : ${NAME}_CHUNK_BYTES;
        stream->failed = stream->storage->read(stream->storage->context, stream->slot, stream->offset, bytes, part);
        if (!stream->failed) stream->checksum = update_crc32(stream->checksum, bytes, part);
        stream->offset += part, bytes += part, size -= part;
    }
}

NOINLINE void write_stream(Stream *stream, BytePtr chunk, const void *data, uint32_t size) {
    stream->checksum = update_crc32(stream->checksum, (const uint8_t *)data, size);
    for (uint32_t i = 0; i < size && !stream->failed; i++) {
        chunk[stream->offset++ % ${NAME}_CHUNK_BYTES] = ((const uint8_t *)data)[i];
        if (stream->offset % ${NAME}_CHUNK_BYTES == 0) {
            const ${name}_storage *storage = stream->storage;
            uint32_t start = stream->offset - ${NAME}_CHUNK_BYTES;
            stream->failed = storage->write(storage->context, stream->slot, start, chunk, ${NAME}_CHUNK_BYTES);
        }
    }
}

/* Whether the slot holds a valid checkpoint of any model. For one from `fit`, only the prefix is verified. */
NOINLINE int is_intact(Stream *stream, int slot, Header *header) {
    uint32_t words[8], expected;
    open_slot(stream, slot);
    read_stream(stream, header, sizeof *header);
    if (stream->failed || header->magic != MAGIC) return 0;
    read_stream(stream, words, 12);
    if (!stream->failed && words[0] == PREFIX_LENGTH_TAG) header->length = words[2];
    if (header->length < stream->offset + 4 || header->length > stream->storage->slot_bytes) return 0;
    for (uint32_t remaining; !stream->failed && (remaining = header->length - 4 - stream->offset) != 0;) {
        read_stream(stream, words, remaining < sizeof words ? remaining : sizeof words);
    }
    expected = stream->checksum;
    read_stream(stream, words, 4);
    return !stream->failed && words[0] == expected;
}

/* The slot with the newest intact checkpoint, or -1. Sequence numbers may wrap. */
NOINLINE int find_newest_slot(Stream *stream, Header *headers) {
    int first = is_intact(stream, 0, headers), second = is_intact(stream, 1, headers + 1);
    return second && (!first || headers[1].sequence - headers[0].sequence < 0x80000000u) ? 1 : first - 1;
}

/* Seeks to a section's content in the open slot, and returns its size, or 0 if it is absent. */
NOINLINE uint32_t seek_section(Stream *stream, uint32_t length, uint32_t tag) {
    uint32_t entry[2]; /* tag, size */
    for (stream->offset = sizeof(Header); stream->offset + sizeof entry + 4 < length; stream->offset += entry[1]) {
        read_stream(stream, entry, sizeof entry);
        if (stream->failed || entry[1] > length - 4 - stream->offset) break;
        if (entry[0] == tag) return entry[1];
    }
    return 0;
}

/* Whether the slot has each required section with the expected size. Reads them into `arena` unless it is NULL. */
NOINLINE int read_sections(Stream *stream, uint32_t length, BytePtr arena) {
    for (const Section *section = sections; section < END_OF_SECTIONS; section++) {
        if (section->flags & IN_STORE) continue;
        uint32_t size = seek_section(stream, length, section->tag);
        if (size ? size != section->size : !(section->flags & IS_OPTIONAL)) return 0;
        if (arena) read_stream(stream, arena + section->offset, size);
    }
    return 1;
}

#if ${NAME}_STORE_SIZE
/* Reads a store of any capacity, unless its rows have another size. A golden-ratio sequence selects the rows to keep,
 * since it samples evenly whether classes are in runs or interleaved. */
NOINLINE void read_store(Stream *stream, uint32_t length, BytePtr arena) {
    const StoreTable *table = END_OF_STORE_TABLES - 1;
    uint32_t stored = 0, capacity = seek_section(stream, length, table->tag) / table->row_bytes;
    if (!capacity || seek_section(stream, length, STORED_COUNT_TAG) != 4) return;
    read_stream(stream, &stored, 4);
    if (stored > capacity) return;
    for (table = store_tables; table < END_OF_STORE_TABLES; table++) {
        if (seek_section(stream, length, table->tag) != ((uint64_t)capacity * table->row_bytes + 3) / 4 * 4) return;
    }
    uint32_t row_count = (uint32_t)k_max((int)stored, k_min((int)capacity, ${NAME}_STORE_SIZE));
    for (table = store_tables; table < END_OF_STORE_TABLES; table++) {
        seek_section(stream, length, table->tag);
        for (uint32_t row = 0, kept = 0; row < row_count; row++) {
            if ((uint64_t)(row * 633 & 1023) * (row_count - row) >> 10 < ${NAME}_STORE_SIZE - kept) {
                read_stream(stream, arena + table->offset + kept++ * table->row_bytes, table->row_bytes);
            } else {
                stream->offset += table->row_bytes;
            }
        }
    }
    COUNTERS(arena)[COUNTER_STORED_COUNT] = k_min((int)stored, ${NAME}_STORE_SIZE);
}
#endif

${name}_status ${name}_load(${name}_trainer *trainer, const ${name}_storage *storage) {
    Stream stream;
    Header headers[2];
    stream.storage = storage, stream.failed = 0;
    if (!is_marked(trainer)) return ${NAME}_ARENA_OVERWRITTEN;
    int slot = find_newest_slot(&stream, headers), is_compatible = 0;
    open_slot(&stream, slot);
    if (slot >= 0 && headers[slot].version == VERSION && headers[slot].identity == IDENTITY) {
        is_compatible = read_sections(&stream, headers[slot].length, NULL);
    }
    if (stream.failed) return ${NAME}_STORAGE_FAILED;
    if (slot < 0) {
        const Header *header = headers + (headers[0].magic != MAGIC);
        if (header->magic != MAGIC) return ${NAME}_NO_CHECKPOINT;
        /* A header that was only partly written still has erased bits at the top of its length. */
        int is_too_long = header->length > storage->slot_bytes && !(header->length >> 31);
        return is_too_long ? ${NAME}_SLOT_TOO_SMALL : ${NAME}_DAMAGED_CHECKPOINT;
    }
    if (!is_compatible) return ${NAME}_WRONG_MODEL;
    unmark_arena(trainer, 0);
    restore_sections(ARENA(trainer), IS_OPTIONAL);
    is_compatible = read_sections(&stream, headers[slot].length, ARENA(trainer));
#if ${NAME}_STORE_SIZE
    read_store(&stream, headers[slot].length, ARENA(trainer));
#endif
    mark_arena(trainer, 0);
    if (!is_compatible || stream.failed) {
        ${name}_create_in(trainer, ${NAME}_ARENA_BYTES); /* discards the partially loaded state */
        return ${NAME}_STORAGE_FAILED;
    }
    return run_routine(trainer, RUN_RESET, NULL, NULL);
}

NOINLINE void write_slot(Stream *stream, const Header *header, const uint8_t *arena) {
    uint32_t words[(${NAME}_CHUNK_BYTES + 3) / 4], checksum;
    BytePtr chunk = (BytePtr)words;
    write_stream(stream, chunk, header, sizeof *header);
    write_stream(stream, chunk, manifest, MANIFEST_BYTES);
    for (const Section *section = sections; section < END_OF_SECTIONS; section++) {
        write_stream(stream, chunk, &section->tag, 4);
        write_stream(stream, chunk, &section->size, 4);
        write_stream(stream, chunk, arena + section->offset, section->size);
    }
    checksum = stream->checksum;
    write_stream(stream, chunk, &checksum, 4);
    while (stream->offset % ${NAME}_CHUNK_BYTES && !stream->failed) write_stream(stream, chunk, "\377", 1);
}

INLINE ${name}_status save_checkpoint(${name}_trainer *trainer, const ${name}_storage *storage) {
    Stream stream;
    Header headers[2], header; /* Optimized for size, an initializer would call the C library's memcpy. */
    stream.storage = storage, stream.failed = 0;
    header.magic = MAGIC, header.version = VERSION, header.identity = IDENTITY;
    header.sequence = 0, header.length = ${NAME}_CHECKPOINT_BYTES;
    if (COUNTERS(trainer)[COUNTER_PENDING_COUNT]) return ${NAME}_MID_BATCH;
    if (storage->slot_bytes / ${NAME}_CHUNK_BYTES * ${NAME}_CHUNK_BYTES < header.length) return ${NAME}_SLOT_TOO_SMALL;
    for (const Section *section = sections; section < END_OF_SECTIONS; section++) {
        for (uint32_t i = 0; (section->flags & MUST_BE_FINITE) && i < section->size; i += 4) {
            int bits = *(IntPtr)(void *)(ARENA(trainer) + section->offset + i);
            if ((bits & 0x7F800000) == 0x7F800000) return ${NAME}_NOT_FINITE;
        }
    }
    int newest = find_newest_slot(&stream, headers), slot = newest == 0;
    if (newest >= 0) header.sequence = headers[newest].sequence + 1;
    if (stream.failed || storage->erase(storage->context, slot)) return ${NAME}_STORAGE_FAILED;
    open_slot(&stream, slot);
    write_slot(&stream, &header, ARENA(trainer));
    int is_verified = is_intact(&stream, slot, headers) && headers->sequence == header.sequence;
    return is_verified ? ${NAME}_OK : ${NAME}_STORAGE_FAILED;
}

${name}_status ${name}_save(${name}_trainer *trainer, const ${name}_storage *storage) {
    if (!unmark_arena(trainer, 0)) return ${NAME}_ARENA_OVERWRITTEN;
    return mark_arena(trainer, save_checkpoint(trainer, storage));
}

#if defined(__clang__) && defined(__OPTIMIZE__)
#pragma clang attribute pop
#endif
