/* The block shuffle, a position at a time. Checkpoints depend on every bit: see docs/formats.md. */
#include "kernel.h"

enum { SHORT = 1024, BINS = 256 };

/* A short permutation sorts its rows by their hashes. One place of it needs only one bin sorted. */
static int64_t row_at(int64_t position, int64_t length, uint64_t key) {
    if (length > SHORT) {
        ladle_permute(&position, 1, length, key);
        return position;
    }
    uint64_t hashes[SHORT];
    uint16_t sizes[BINS] = {0}, rows[SHORT];
    for (int64_t row = 0; row < length; row++)
        sizes[(hashes[row] = ladle_splitmix64(key, (uint64_t)row)) >> 56]++;
    uint64_t bin = 0;
    while (position >= sizes[bin]) position -= sizes[bin++];
    int count = 0;
    for (int64_t row = 0; row < length; row++)
        if (hashes[row] >> 56 == bin) rows[count++] = (uint16_t)row;
    for (int i = 0;; i++) {
        int64_t lower = 0;
        for (int j = 0; j < count; j++) lower += hashes[rows[j]] < hashes[rows[i]];
        if (lower == position) return rows[i];
    }
}

int64_t ladle_block_row(int64_t position, int64_t length, uint64_t key, int64_t block_size,
                        int64_t window_size) {
    enum { LANE_KEY, BLOCK_KEY, ROUND_KEY, SHIFT_KEY, SPARE_KEY, TURN };
    const int64_t block = block_size < length ? block_size : length;
    int64_t lanes = window_size / block_size < length / block ? window_size / block_size : length / block;
    if (lanes > INT64_C(1) << 31) lanes = INT64_C(1) << 31;
    const int64_t rounds = length / lanes, spare = length % lanes, last = rounds / block - 1;
    const int64_t round = position / lanes, lane = position % lanes;
    int64_t stratum;
    uint64_t offset = (uint64_t)rounds;
    if (round == rounds) {
        stratum = ((row_at(lane, spare, ladle_splitmix64(key, SPARE_KEY)) + 1) * lanes - 1) / spare;
    } else {
        const int64_t window = round / block < last ? round / block : last;
        stratum = row_at(lane, lanes, ladle_splitmix64(ladle_splitmix64(key, LANE_KEY), (uint64_t)window));
        const int64_t size = window < last ? block : rounds - last * block;
        const int64_t slot = window < last
            ? row_at((stratum + window) % last, last, ladle_splitmix64(key, BLOCK_KEY)) : last;
        const int64_t within = row_at((round + lane) % size, size, ladle_splitmix64(key, ROUND_KEY));
        const uint64_t shift = ladle_splitmix64(ladle_splitmix64(key, SHIFT_KEY), (uint64_t)stratum);
        offset = (shift % (uint64_t)rounds + (uint64_t)(slot * block + within)) % (uint64_t)rounds;
    }
    const uint64_t first = (uint64_t)(stratum * rounds + stratum * spare / lanes);
    return (int64_t)((ladle_splitmix64(key, TURN) % (uint64_t)length + first + offset) % (uint64_t)length);
}
