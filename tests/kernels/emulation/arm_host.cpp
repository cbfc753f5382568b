// Calls a library's functions for the process that started it. tests/kernels/arm.py runs this under
// QEMU, so that an ARM build works on tensors in an x86 process.
//
// Pointers keep their meaning: the first touch of a page fetches it to the same address here, and
// all such pages go back when the function returns.

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

constexpr int64_t kPageBytes = 4096, kMostPages = 1 << 20;
enum : int64_t { kFetch, kGiveBack, kReturn };

static char* fetched[kMostPages];
static int64_t fetched_count;

template <class Bytes, class Transfer>
static void transfer_all(Transfer transfer, int file, Bytes* bytes, int64_t size) {
  for (int64_t done = 0, count; done < size; done += count) {
    if ((count = transfer(file, bytes + done, size - done)) <= 0) _exit(0);
  }
}

static void receive(void* to, int64_t size) { transfer_all(read, 0, (char*)to, size); }
static void send(const void* from, int64_t size) { transfer_all(write, 1, (char*)from, size); }

static void announce(int64_t kind, int64_t value) {
  const int64_t message[] = {kind, value};
  send(message, sizeof message);
}

static void fetch_page(int, siginfo_t* fault, void*) {
  char* const page = (char*)((int64_t)fault->si_addr & -kPageBytes);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (!page || mmap(page, kPageBytes, PROT_READ | PROT_WRITE, flags, -1, 0) != page) _exit(1);
  announce(kFetch, (int64_t)page);
  receive(page, kPageBytes);
  fetched[fetched_count++] = page;
}

// Replaces the C library's, whose `dc zva` QEMU 7.2 does not restart rightly after a fault.
extern "C" void* memset(void* to, int byte, size_t size) noexcept {
  for (size_t i = 0; i < size; ++i) static_cast<volatile char*>(to)[i] = byte;
  return to;
}

int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  struct sigaction action = {};
  action.sa_sigaction = fetch_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  while (library) {
    struct {
      char name[64];
      int64_t words[12];
      float floats[4];
    } call;
    receive(&call, sizeof call);
    // Integers and floats have registers of their own, so one signature fits every function.
    const auto invoke = [&](auto... all) {
      return ((int64_t(*)(decltype(all)...))dlsym(library, call.name))(all...);
    };
    const auto& [name, w, f] = call;
    const int64_t result = invoke(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10],
                                  w[11], f[0], f[1], f[2], f[3]);
    while (fetched_count) {
      char* const page = fetched[--fetched_count];
      announce(kGiveBack, (int64_t)page);
      send(page, kPageBytes);
      munmap(page, kPageBytes);
    }
    announce(kReturn, result);
  }
  return 1;
}
