// The formats of products. A library holds the tiles of only those that its generated source names.
#pragma once

// How products hold their two sides. The W formats keep the activations in float. No schedule names
// SCALED, which is float in blocks that are scaled as those of INT16 are.
typedef enum { FLOAT, W16, W8, W4, INT16, INT8, W12, SCALED, FORMATS } Format;

// tile.h defines a table for each format and each width of a tile, in vectors.
enum { WIDTHS = 4 };
typedef struct TileTable TileTable;
#define EACH_WIDTH(F, format) F(format, 1) F(format, 2) F(format, 3) F(format, 4)
#define EACH_TABLE(F) \
  EACH_WIDTH(F, FLOAT) EACH_WIDTH(F, W16) EACH_WIDTH(F, W8) EACH_WIDTH(F, W4) \
  EACH_WIDTH(F, INT16) EACH_WIDTH(F, INT8) EACH_WIDTH(F, W12) EACH_WIDTH(F, SCALED)
#define DECLARE_TABLE(format, vectors) extern const TileTable format##_##vectors##_TILES;
EACH_TABLE(DECLARE_TABLE)

// The generated file defines this. A table that it leaves out is NULL.
extern const TileTable *const tile_tables[FORMATS][WIDTHS];
