// What a kernel that was compiled for the host and the scheduler of its threads say to each other.
#pragma once

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
};

struct Position {
  Dim3 thread, block, block_size, grid_size;
};

struct Kernel {
  unsigned long argument_bytes;
  void (*run)(const void* argument);
  void (*poison_shared_memory)();
};

#pragma GCC visibility push(default)
extern Position position;  // of the thread that is running

void barrier(int line);
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane);
#pragma GCC visibility pop

}  // namespace emulator
