// The calls between the card and the Python that does its arithmetic. Those that return a number give 0 for success.
#pragma once
#include "card.h"

struct Python {
  int (*launch)(const char* source, const unsigned* grid, unsigned threads, void** parameters, Handle stream);
  int (*begin_replay)(Handle stream);
  int (*replay)(long work);
};

extern Python python;

// Work on the stream reads or writes this memory.
API void card_use(Handle stream, char* start, size_t size);
