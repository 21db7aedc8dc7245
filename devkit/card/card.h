// What the mock card's parts share. Each exported function stands in for the CUDA call of the same name.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#define API extern "C" __attribute__((noipa))
// Never held during a call into Python, whose own lock may belong to a thread that waits for this one.
#define LOCKED std::lock_guard<std::recursive_mutex> held(card_lock())

enum Status {
  OK = 0,
  INVALID = 1,
  NO_MEMORY = 2,
  NO_CARD = 101,
  NO_FILE = 301,
  OTHER_CARD = 400,
  FAULT = 719,
  UNSUPPORTED = 801,
  IN_CAPTURE = 900,
  INVALIDATED = 901,
};

using Handle = void*;

// The low bits of a handle tell its card.
const int MAX_CARDS = 16;
inline int card_of(Handle handle) { return uintptr_t(handle) % MAX_CARDS; }
// This thread's.
int current_card();
// The null stream is the default one of the current card.
inline Handle resolved(Handle stream) { return stream ? stream : Handle(uintptr_t(MAX_CARDS + current_card())); }
inline bool is_default(Handle stream) { return uintptr_t(stream) < 2 * MAX_CARDS; }

struct Graph {
  // The one that it was captured on.
  Handle stream;
  long id;
  std::vector<std::function<int()>> work;
  bool is_invalid = false;
  std::vector<char*> memory;
  // Of what its capture has allocated: the bytes not freed inside it, and the most at any time.
  size_t unfreed = 0, peak = 0;
  ~Graph();
};

std::recursive_mutex& card_lock();
int setting(const char* name, int usual);
bool computes();
Handle new_handle(int card = current_card());
int fail(int status);
inline int noted(int status) { return status ? fail(status) : OK; }
int open_context(int card = current_card());
API long card_count(const char* name, long amount);

size_t capacity();
API bool card_owns(const void* address);
// The card that has this address, or -1.
API int card_owner(const void* address);
// A graph gets its memory at its launch.
int provide_for(Graph& graph);

Graph* capture_of(Handle stream);
// An error if the stream's capture has been invalidated.
API int card_capture_status(Handle stream);
int finish_all(int card = current_card());
// An upload counts as overlapped if it does not wait for the last Triton kernel before it.
void note_kernel(Handle stream);
// The stream overwrites or frees this memory, which no other stream may still be using.
void claim(Handle stream, char* start, size_t size);
