// Runs Winograd's method. The GEMMs' rows are tiles, and their steps are terms.
//
//   task: range of tile blocks, range of panels
//     tile block  transforms its inputs, unless they are shared
//       panel
//         K block transforms its weights, unless they are shared: then there is one K block
//           point one GEMM; the weights stream past in the order in which they are packed
//         tile    transforms the sums back, and stores the outputs

#include "conv/winograd/pack.h"
#include "conv/winograd/prefetch.h"
#include "gemm/indirect.h"

namespace layerkit::conv::winograd {
namespace {

// Shared inputs are transformed by tasks of so many channels.
constexpr Index kTaskChannels = 64;

// So many floats of shared weights stay in the second-level cache from block to block.
constexpr Index kCachedWeights = 64 << 10;

// Rows of a tile block, and the taps of the untiled axis at which they read more than padding.
struct Submatrix {
  Range rows, taps;
};

// Skipping the padding saves a sixth of the work on four planes. It pays only where planes are
// whole register tiles.
Index list_submatrices(const Axis& untiled, const TileBlock& block, Submatrix* list) {
  const Index tiles = block.tiles.size();
  list[0] = {{0, block.rows()}, {0, untiled.taps}};
  if (tiles % kUsualRegisterRows != 0) return 1;
  Index count = 0;
  for (Index plane = 0; plane < block.planes.size(); ++plane) {
    const Index origin = untiled.origin + (block.planes.first + plane) * untiled.stride;
    const Range taps = inside(origin, untiled.dilation, untiled.taps, untiled.input_size);
    if (count == 0 || taps.first != list[count - 1].taps.first ||
        taps.end != list[count - 1].taps.end) {
      list[count++] = {{plane * tiles, 0}, taps};
    }
    list[count - 1].rows.end = (plane + 1) * tiles;
  }
  return count;
}

class Forward {
 public:
  Forward(const Plan& plan, const Arrays& arrays, const float* shared, const Workers& workers)
      : plan_(plan), arrays_(arrays), shared_(shared), workers_(workers) {
    inputs_.list_terms(plan.channels.inputs, term_steps_.part());
  }

  std::vector<Range> run() const {
    if (plan_.shares_inputs) pack_all_inputs();
    workers_.parallel_for(plan_.tasks(), [&](Index index, Index worker) {
      const Plan::Task task = plan_.task(index);
      for (Index block = task.tile_blocks.first; block < task.tile_blocks.end; ++block) {
        run_tile_block(task, block, worker);
      }
      arrays_.output.finish();
    });
    return abandoned_samples();
  }

 private:
  std::vector<Range> abandoned_samples() const {
    std::vector<Range> runs;
    for (Index sample = 0; sample < Index(is_abandoned_.size()); ++sample) {
      if (!is_abandoned_[sample]) continue;
      if (runs.empty() || runs.back().end < sample) runs.push_back({sample, sample});
      ++runs.back().end;
    }
    return runs;
  }

  bool is_abandoned(const TileBlock& block) const {
    const Index last = tiling_.sample(block.tiles.end - 1);
    for (Index sample = tiling_.sample(block.tiles.first); sample <= last; ++sample) {
      if (!is_abandoned_[sample]) return false;
    }
    return true;
  }

  // Each part is a tile block of a group.
  void pack_all_inputs() const {
    const Index inputs = plan_.channels.inputs, groups = plan_.channels.groups;
    const Index cuts = ceil_div(inputs, kTaskChannels);
    workers_.parallel_for(input_parts_ * cuts, [&](Index task, Index) {
      const Index part = task / cuts, first = part % groups * inputs;
      const Index own = first + task % cuts * kTaskChannels;
      inputs_.pack(arrays_.input, tiling_.block(part / groups), {first, first + inputs},
                   {own, std::min(own + kTaskChannels, first + inputs)}, part);
    });
  }

  WeightBlock weight_block(Index panel, Range terms) const {
    return {tiling_, plan_.channels, plan_.panels[panel], terms};
  }

  void run_tile_block(const Plan::Task& task, Index index, Index worker) const {
    const TileBlock block = tiling_.block(index);
    if (is_abandoned(block)) return;
    const Range input_channels = plan_.panels[task.panels.first].inputs;
    const Index group = input_channels.first / plan_.channels.inputs;
    const Index part = plan_.shares_inputs ? index * plan_.channels.groups + group : worker;
    if (!plan_.shares_inputs)
      inputs_.pack(arrays_.input, block, input_channels, input_channels, part);
    inputs_.list_tiles(block, tile_rows_.part(worker));
    pad_rows(tile_rows_.part(worker), block.rows());
    tiling_.list_output_tiles(block, output_tiles_.part(worker));
    const Index submatrices = list_submatrices(tiling_.untiled, block, submatrices_.part(worker));

    for (Index number = task.panels.first; number < task.panels.end; ++number) {
      const ChannelBlock& panel = plan_.panels[number];
      const Index vectors = panel.output_vectors();
      for (Index k_block = 0; k_block < plan_.k_blocks; ++k_block) {
        const Range terms = plan_.k_block(k_block);
        if (is_local_) {
          pack_weights(weight_block(number, terms), arrays_.weights, local_weights_.part(worker),
                       weight_pitch_);
        }
        const float* weights =
            is_local_ ? local_weights_.part(worker) : shared_ + number * plan_.panel_size();
        PrefetchQueue queue = enqueue_next(task, index, number, k_block, worker);
        queue.spread_over(scheme_.size() * ceil_div(block.rows(), register_rows(vectors)));
        multiply_points(weights, terms, vectors, submatrices, queue, part, worker);
      }
      for (Index row = 0; row < block.rows(); ++row) {
        if (!unpack_output(scheme_, sums_.part(worker) + row * vectors * kLanes, sum_pitch_,
                           arrays_.output, output_tiles_.part(worker)[row], panel.outputs)) {
          is_abandoned_[tiling_.sample(block.tiles.first + row % block.tiles.size())] = true;
        }
      }
    }
  }

  // What to fetch during a K block's GEMMs: the next local weights, and in the last one also where
  // this panel's outputs go, and its part of the next tile block's inputs.
  PrefetchQueue enqueue_next(const Plan::Task& task, Index block, Index panel, Index k_block,
                             Index worker) const {
    PrefetchQueue queue = prefetcher_.empty_queue(worker);
    const bool is_last = k_block + 1 == plan_.k_blocks;
    if (is_local_ && panel + is_last < task.panels.end) {
      enqueue_weights(weight_block(panel + is_last, plan_.k_block(is_last ? 0 : k_block + 1)),
                      arrays_.weights, queue);
    }
    if (!is_last) return queue;
    if (arrays_.output.reads()) {
      prefetcher_.enqueue_outputs(arrays_.output, tiling_.block(block), plan_.panels[panel].outputs,
                                  queue, worker);
    }
    if (!plan_.shares_inputs && block + 1 < tiling_.blocks()) {
      prefetcher_.enqueue_inputs(arrays_.input, tiling_.block(block + 1),
                                 plan_.panels[panel].inputs, panel - task.panels.first,
                                 task.panels.size(), queue, worker);
    }
    return queue;
  }

  void multiply_points(const float* weights, Range terms, Index vectors, Index submatrices,
                       PrefetchQueue& queue, Index part, Index worker) const {
    const Index width = vectors * kLanes, terms_per_tap = terms_ / tiling_.untiled.taps;
    const Pairs pairs = plan_.channels.inputs % 2 == 0 ? Pairs::kOfSteps : Pairs::kNone;
    for (Index point = 0; point < scheme_.size(); ++point) {
      if (fetches_shared_) {
        queue.put_first(
            weights + (point + 1) * weight_pitch_, terms_ * width,
            submatrices_.part(worker)[submatrices - 1].rows.end / register_rows(vectors));
      }
      for (Index index = 0; index < submatrices; ++index) {
        const auto [rows, taps] = submatrices_.part(worker)[index];
        const Index first = std::clamp(taps.first * terms_per_tap, terms.first, terms.end);
        const Index end = std::clamp(taps.end * terms_per_tap, first, terms.end);
        // The first K block must write every row.
        if (first == end && terms.first > 0) continue;
        const Gemm gemm{inputs_.at_point(point, part),
                        tile_rows_.part(worker) + rows.first,
                        rows.size(),
                        term_steps_.part() + first,
                        end - first,
                        weights + point * weight_pitch_ + (first - terms.first) * width,
                        &queue,
                        pairs};
        multiply_into(gemm, vectors,
                      {sums_.part(worker) + point * sum_pitch_ + rows.first * width, width},
                      terms.first > 0);
      }
    }
  }

  const Plan& plan_;
  const Arrays& arrays_;
  const float* const shared_;
  const Workers& workers_;
  const Tiling& tiling_ = plan_.tiling;
  const Scheme& scheme_ = *tiling_.scheme;
  const bool is_local_ = !shared_;
  const bool fetches_shared_ = shared_ && plan_.shared_weights_size() > kCachedWeights;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index terms_ = tiling_.terms(plan_.channels.inputs);
  const Index most_rows_ = tiling_.most_rows() + kRowSlack;
  // From point to point.
  const Index weight_pitch_ = plan_.weight_pitch();
  const Index sum_pitch_ = spread(most_rows_ * plan_.widest_panel);

  const Scratch<Index> term_steps_{terms_};
  const Index input_parts_ =
      plan_.shares_inputs ? tiling_.blocks() * plan_.channels.groups : threads_;
  const PackedInputs inputs_{tiling_, plan_.input, input_parts_};
  // One part for each worker.
  const Scratch<> local_weights_{is_local_ ? plan_.panel_size() : 0, threads_};
  const Scratch<> sums_{scheme_.size() * sum_pitch_, threads_};
  const Scratch<Index> tile_rows_{most_rows_, threads_};
  const Scratch<VoxelTile> output_tiles_{most_rows_, threads_};
  const Scratch<Submatrix> submatrices_{tiling_.most_planes, threads_};
  const Prefetcher prefetcher_{tiling_, threads_};
  // For each sample, whether it has a sum that is not finite.
  mutable std::vector<std::atomic<bool>> is_abandoned_ =
      std::vector<std::atomic<bool>>(tiling_.phase.axes[0].outputs);
};

}  // namespace

void pack_shared_weights(const Plan& plan, const WeightReader& weights, float* packed,
                         const Workers& workers) {
  const Index taps = plan.tiling.untiled.taps, terms = plan.tiling.terms(plan.channels.inputs);
  workers.parallel_for(plan.panels.size() * taps, [&](Index task, Index) {
    const WeightBlock block{plan.tiling, plan.channels, plan.panels[task / taps],
                            part_of(terms, taps, task % taps)};
    const Index first = block.terms.first * block.panel.output_vectors() * kLanes;
    pack_weights(block, weights, packed + task / taps * plan.panel_size() + first,
                 plan.weight_pitch());
  });
}

std::vector<Range> run(const Plan& plan, const Arrays& arrays, const float* shared,
                       const Workers& workers) {
  return Forward(plan, arrays, shared, workers).run();
}

}  // namespace layerkit::conv::winograd
