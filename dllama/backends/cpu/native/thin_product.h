// A router or a mixer has so few rows that whole strips would leave most threads idle while a token waits.
#pragma once

#include "product.h"

enum { THIN_TOKENS = 4 };

INLINE bool routes_thinly(int rows) { return rows <= THIN_TOKENS; }

// Like `multiply`, for one float matrix and up to THIN_TOKENS rows, with only a norm and a bias.
Status multiply_thin(Machine *machine, const Product *product);
