// Tells which builds of the kernels this CPU and its system can run. The names are builds.py's.

#include <cstring>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the matrix unit only once it has asked, which it does for all threads.
static bool ask_for_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__x86_64__)
static bool ask_for_amx() { return false; }
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_neon_dot() { return true; }  // every Mac of that architecture
#elif defined(__aarch64__)
static bool has_neon_dot() { return false; }
#endif

#pragma GCC visibility push(default)

extern "C" const char* kvgrove_source() { return KVGROVE_SOURCE; }

extern "C" int kvgrove_can_run(const char* isa) {
  const auto is = [&](const char* name) { return std::strcmp(isa, name) == 0; };
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C, whose name older compilers do not know here.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_bf16 =
      avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  if (is("avx2")) return avx2;
  if (is("avx512")) return avx512;
  if (is("avx512_bf16")) return avx512_bf16;
  if (is("amx")) return avx512_bf16 && ask_for_amx();
#elif defined(__aarch64__)
  if (is("neon_dot")) return has_neon_dot();
#endif
  return is("portable");
}

#pragma GCC visibility pop
