// Every kernel, written once over the primitives that the including instruction set has defined.
#include "tile.inl"
// The rest build on the tile.
#include "attention.inl"
#include "delta_net.inl"
#include "grouped.inl"
#include "limits.inl"
#include "linear.inl"
#include "rows.inl"
#include "sampler.inl"
// This lists what they define.
#include "formats.inl"
