// The library's two exports. Only this file is compiled for every processor of the architecture,
// so that one which lacks the kernels' instructions can load the library and be told so.
#include "runtime.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int _fltused;
int DllMainCRTStartup(void) { return 1; }
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#ifdef __x86_64__
#include <cpuid.h>

static int has(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

EXPORT int autotune_supported(void) {
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
  // The operating system must also save the vector registers.
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, NEEDS_AVX512 ? 0xE6 : 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  if (!has(b, bit_AVX2)) return 0;
  if (NEEDS_AVX512)
    return has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
           (!NEEDS_DOT || has(c, bit_AVX512VNNI));
  return !NEEDS_DOT || (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI));
}
#elif NEEDS_DOT && defined(__linux__)
EXPORT int autotune_supported(void) {
  extern unsigned long getauxval(unsigned long);
  enum { AT_HWCAP = 16, HWCAP_ASIMDDP = 1 << 20 };
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}
#else
EXPORT int autotune_supported(void) { return 1; }
#endif

// With no operator registered, the runtime runs the bodies of the model's functions.
EXPORT Status RegisterCustomOps(void *options, const ApiBase *base) {
  return autotune_supported() ? add_operators(options, base) : NULL;
}

// The compiler may call these two for any copy or initialization.
void *memcpy(void *restrict to, const void *restrict from, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = ((const char *)from)[i];
  return to;
}

void *memset(void *to, int value, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = (char)value;
  return to;
}
