// Several vectors that go through a formula side by side.
//
// An exponential is one long chain of dependent instructions, and the CPU does not look far enough
// ahead to overlap the chains of a loop's turns. Interleaved, they run three times as fast.
#pragma once

#include "simd.h"

namespace layerkit {

struct VecGroup {
  static constexpr int kVectors = 4;
  static constexpr Index kFloats = kVectors * kLanes;

  Vec vectors[kVectors];
};

LAYERKIT_INLINE Vec member(const VecGroup& group, int index) { return group.vectors[index]; }
LAYERKIT_INLINE Vec member(float value, int) { return splat(value); }

// Applies a function of vectors to vectors, or to each member of groups. A float serves all
// members.
template <typename Function, typename... Operands>
LAYERKIT_INLINE auto each(const Function& function, const Operands&... operands) {
  if constexpr ((std::is_same_v<Operands, VecGroup> || ...)) {
    static_assert(VecGroup::kVectors == 4);
    return VecGroup{{function(member(operands, 0)...), function(member(operands, 1)...),
                     function(member(operands, 2)...), function(member(operands, 3)...)}};
  } else {
    return function(operands...);
  }
}

#define LAYERKIT_GROUP_OPERATOR(sign)                                                         \
  template <typename A, typename B,                                                           \
            typename =                                                                        \
                std::enable_if_t<std::is_same_v<A, VecGroup> || std::is_same_v<B, VecGroup>>> \
  LAYERKIT_INLINE VecGroup operator sign(const A& a, const B& b) {                            \
    return each([](Vec x, Vec y) LAYERKIT_INLINE_LAMBDA { return x sign y; }, a, b);          \
  }
LAYERKIT_GROUP_OPERATOR(+)
LAYERKIT_GROUP_OPERATOR(-)
LAYERKIT_GROUP_OPERATOR(*)
LAYERKIT_GROUP_OPERATOR(/)
#undef LAYERKIT_GROUP_OPERATOR

LAYERKIT_INLINE Vec sum_members(Vec vector) { return vector; }
LAYERKIT_INLINE Vec sum_members(const VecGroup& group) {
  return (group.vectors[0] + group.vectors[1]) + (group.vectors[2] + group.vectors[3]);
}

LAYERKIT_INLINE VecGroup load_group(const float* from) {
  return {{load(from), load(from + kLanes), load(from + 2 * kLanes), load(from + 3 * kLanes)}};
}
LAYERKIT_INLINE void store(float* to, const VecGroup& group) {
  unrolled<VecGroup::kVectors>(
      [&](auto n) LAYERKIT_INLINE_LAMBDA { store(to + n * kLanes, group.vectors[n]); });
}

// Calls body(offset, load), where load(pointer) reads a group or, at the end, a vector. `count` is
// a number of floats, in whole vectors.
template <typename Body>
LAYERKIT_INLINE void for_each_group(Index count, const Body& body) {
  Index at = 0;
  for (; at + VecGroup::kFloats <= count; at += VecGroup::kFloats) {
    body(at, [](const float* from) LAYERKIT_INLINE_LAMBDA { return load_group(from); });
  }
  for (; at < count; at += kLanes) {
    body(at, [](const float* from) LAYERKIT_INLINE_LAMBDA { return load(from); });
  }
}

}  // namespace layerkit
