// Calls the library for a process of another architecture: see emulated.py.
// Usage: relay LIBRARY ARENA_DESCRIPTOR ARENA_ADDRESS ARENA_BYTES
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef int64_t Word;
// Floats and integers travel in separate registers, so this one type can call every export.
typedef Word Export(float, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW), *arena = (void *)atol(arguments[3]);
    if (!library || mmap(arena, atol(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(arguments[2]), 0) != arena) {
        fprintf(stderr, "relay: %s\n", library ? "the arena's address is taken" : dlerror());
        return 1;
    }
    struct {
        char name[28];
        float real;
        Word words[12];
    } call;
    while (fread(&call, sizeof call, 1, stdin)) {
        const Word *w = call.words;
        Export *function = (Export *)dlsym(library, call.name);
        Word result = function(call.real, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11]);
        // The result, or for the one export that returns text, that text.
        char reply[32] = {0};
        if (function == (Export *)dlsym(library, "dl_kernels_name")) snprintf(reply, sizeof reply, "%s", (char *)result);
        else snprintf(reply, sizeof reply, "%lld", (long long)result);
        puts(reply);
        fflush(stdout);
    }
}
