// XLA maps its large buffers anew for every execution, and faulting them in 4 KiB at a time can
// take as long as a convolution. So results ask Linux for huge pages, as NumPy's arrays do,
// unless LAYERKIT_HUGE_PAGES is 0.
#pragma once

#if defined(__linux__)
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <cstdlib>

#include "kernel.h"

namespace layerkit {

#if defined(MADV_HUGEPAGE)

// Linux 6.11's `struct procmap_query`, which the headers of the build may be too old to have.
struct MappingQuery {
  uint64_t size, flags, address, first, end, others[8];
};

// XLA keeps an execution's temporaries in one mapping, so advice beyond the result also serves the
// ops between the kernels. But Linux merges neighbouring mappings, and a huge page inflates memory
// that its owner uses sparsely, so the reach is bounded. An older Linux does not tell the mapping.
inline void ask_for_huge_pages(const void* result, Index bytes) {
  constexpr Index kHugePage = 2 << 20, kReach = 32 << 20;
  static const char* const setting = std::getenv("LAYERKIT_HUGE_PAGES");
  static const bool is_off = setting && std::string_view(setting) == "0";
  if (is_off || bytes < kHugePage) return;
  const Index address = reinterpret_cast<intptr_t>(result);
  Index first = address / kHugePage * kHugePage, end = round_up(address + bytes, kHugePage);
  if (const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC); maps >= 0) {
    MappingQuery query{sizeof query, 0, static_cast<uint64_t>(address), 0, 0, {}};
    if (ioctl(maps, _IOWR('f', 17, MappingQuery), &query) == 0) {
      first = std::clamp<Index>(query.first, first - kReach, first);
      end = std::clamp<Index>(query.end, end, end + kReach);
    }
    close(maps);
  }
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

#else

inline void ask_for_huge_pages(const void*, Index) {}

#endif

}  // namespace layerkit
