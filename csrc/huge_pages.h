// XLA maps its large buffers anew for every execution, and faulting them in 4 KiB at a time can
// take as long as a convolution. So results ask Linux for huge pages, as NumPy's arrays do.
#pragma once

#include <cstdlib>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernel.h"

namespace layerkit {

// For the pages that the result touches, unless LAYERKIT_HUGE_PAGES is 0.
inline void ask_for_huge_pages([[maybe_unused]] const void* result, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  static const char* const setting = std::getenv("LAYERKIT_HUGE_PAGES");
  static const bool is_off = setting && std::string_view(setting) == "0";
  if (is_off || bytes < kHugePage) return;
  const Index address = reinterpret_cast<intptr_t>(result), first = address / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), round_up(address + bytes, kHugePage) - first,
          MADV_HUGEPAGE);
#endif
}

}  // namespace layerkit
