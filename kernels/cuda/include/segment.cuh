// What a schedule hands to a main loop.
#pragma once

// A stretch of K for one output tile.
struct Segment {
  int token, column;  // the tile's corner
  int first, last;    // the steps of K, last excluded
  int split_tile;     // its number among the split tiles, or -1 if the segment is all of K
};
