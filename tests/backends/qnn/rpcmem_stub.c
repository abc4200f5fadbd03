// A stand-in for the driver's libcdsprpc.so, with which the real provider opens its allocator on x86.
// It prints each call. RPCMEM_STUB_BLOCKS limits how many blocks it gives.
#include <stdio.h>
#include <stdlib.h>

static int blocks_given = 0;

void *rpcmem_alloc2(int heap, unsigned flags, size_t size) {
  const char *limit = getenv("RPCMEM_STUB_BLOCKS");
  void *block = NULL;
  if ((limit && blocks_given >= atoi(limit)) || posix_memalign(&block, 4096, size)) return NULL;
  blocks_given++;
  fprintf(stderr, "rpcmem: gave %p of %zu bytes\n", block, size);
  return block;
}

void *rpcmem_alloc(int heap, unsigned flags, int size) { return rpcmem_alloc2(heap, flags, size); }

void rpcmem_free(void *block) {
  fprintf(stderr, "rpcmem: freed %p\n", block);
  free(block);
}

int rpcmem_to_fd(void *block) { return 1000 + blocks_given; }

void remote_register_buf_attr2(void *block, size_t size, int descriptor, int attributes) {}
