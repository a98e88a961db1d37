// The formats of products. A library holds the tiles of only those that its generated source names.
#pragma once

// How products hold their two sides. The W formats keep the activations in float. No schedule names
// SCALED, which is float in blocks that are scaled as those of INT16 are.
typedef enum { FLOAT, W16, W8, W4, INT16, INT8, W12, SCALED, FORMATS } Format;

// tile.h defines a table for each format.
typedef struct TileTable TileTable;
extern const TileTable FLOAT_TILES, W16_TILES, W8_TILES, W4_TILES, INT16_TILES, INT8_TILES, W12_TILES, SCALED_TILES;

// The generated file defines this. A format that it leaves out is NULL.
extern const TileTable *const tile_tables[FORMATS];
