// What a tile scheduler hands to a main loop.
#pragma once

// A stretch of K for one output tile.
struct WorkTile {
  int token, column;  // the tile's corner
  int first, last;    // the steps of K, last excluded
  int split_tile;     // its number among the split tiles, or -1 if this is all of K
};
