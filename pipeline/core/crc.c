/* CRC-32C, from the processor where it has the instruction. */
#include "core.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define ADD_WORD(state, word) _mm_crc32_u64(state, word)
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_INSTRUCTION
#define ADD_WORD(state, word) __crc32cd((uint32_t)(state), word)
#define HAS_INSTRUCTION true
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define ADD_WORD(state, word) __crc32cd((uint32_t)(state), word)
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

#define POLYNOMIAL 0x82F63B78u
#define STRETCH 1024

static uint32_t after_byte[256];
/* A state after STRETCH zero bytes. That is linear in the state, so there is a table for each of its four bytes. */
static uint32_t after_stretch[4][256];

static uint32_t add_bytes(uint32_t state, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) state = after_byte[(state ^ (uint8_t)bytes[i]) & 255] ^ (state >> 8);
    return state;
}

static uint32_t (*add)(uint32_t, const char *, size_t) = add_bytes;

#ifdef ADD_WORD
INLINE uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    return word;
}

INLINE uint64_t skip_stretch(uint64_t state) {
    return after_stretch[0][state & 255] ^ after_stretch[1][state >> 8 & 255] ^ after_stretch[2][state >> 16 & 255] ^
           after_stretch[3][state >> 24 & 255];
}

/* Each instruction waits for the one before, so four stretches are taken side by side and then joined. */
WITH_INSTRUCTION static uint32_t add_words(uint32_t start, const char *bytes, size_t length) {
    uint64_t state = start;
    for (; length >= 4 * STRETCH; bytes += 4 * STRETCH, length -= 4 * STRETCH) {
        uint64_t second = 0, third = 0, fourth = 0;
        for (const char *at = bytes; at < bytes + STRETCH; at += 8) {
            state = ADD_WORD(state, word_at(at));
            second = ADD_WORD(second, word_at(at + STRETCH));
            third = ADD_WORD(third, word_at(at + 2 * STRETCH));
            fourth = ADD_WORD(fourth, word_at(at + 3 * STRETCH));
        }
        state = skip_stretch(skip_stretch(skip_stretch(state) ^ second) ^ third) ^ fourth;
    }
    for (; length >= 8; bytes += 8, length -= 8) state = ADD_WORD(state, word_at(bytes));
    return add_bytes((uint32_t)state, bytes, length);
}
#endif

void crc_prepare(void) {
    static const char zeros[STRETCH];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = state & 1 ? state >> 1 ^ POLYNOMIAL : state >> 1;
        after_byte[byte] = state;
    }
#ifdef ADD_WORD
    if (HAS_INSTRUCTION) add = add_words;
#endif
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 0; byte < 256; byte++) after_stretch[place][byte] = add(byte << 8 * place, zeros, STRETCH);
}

uint32_t crc32c(const char *bytes, size_t length) { return ~add(~0u, bytes, length); }
