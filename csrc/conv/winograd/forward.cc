// Runs Winograd's method. The GEMMs' rows are tiles, and their steps are terms.
//
//   task: range of tile blocks, range of panels
//     tile block  transforms its inputs, which stay in the second-level cache
//       panel     transforms its weights, unless they are shared
//         point   one GEMM; the weights stream past in the order in which they are packed
//         tile    transforms the sums back, and stores the outputs
#include "conv/gemm.h"
#include "conv/winograd/pack.h"
#include "conv/winograd/prefetch.h"

namespace layerkit::conv::winograd {
namespace {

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
  Forward(const Plan& plan, const Arrays& arrays, const Workers& workers)
      : plan_(plan), arrays_(arrays), workers_(workers) {
    inputs_.list_terms(plan.channels.inputs, term_steps_.part());
  }

  void run() const {
    const Index taps = tiling_.untiled.taps;
    workers_.parallel_for(is_local_ ? 0 : plan_.panels.size() * taps, [&](Index task, Index) {
      pack_tap(task / taps, task % taps, packed_weights_.part(task / taps));
    });
    workers_.parallel_for(plan_.tasks(), [&](Index index, Index worker) {
      const Plan::Task task = plan_.task(index);
      for (Index block = task.tile_blocks.first; block < task.tile_blocks.end; ++block) {
        run_tile_block(task, block, worker);
      }
    });
  }

 private:
  void pack_tap(Index panel, Index tap, float* packed) const {
    pack_weights({tiling_, plan_.channels, plan_.panels[panel], tap}, arrays_.weights, packed,
                 weight_pitch_);
  }

  // Packs them first, unless they are shared.
  const float* panel_weights(Index panel, Index worker) const {
    if (!is_local_) return packed_weights_.part(panel);
    for (Index tap = 0; tap < tiling_.untiled.taps; ++tap) {
      pack_tap(panel, tap, packed_weights_.part(worker));
    }
    return packed_weights_.part(worker);
  }

  void run_tile_block(const Plan::Task& task, Index index, Index worker) const {
    const TileBlock block = tiling_.block(index);
    const Range input_channels = plan_.panels[task.panels.first].inputs;
    inputs_.pack(arrays_.input, block, input_channels, worker);
    inputs_.list_tiles(block, tile_rows_.part(worker));
    pad_rows(tile_rows_.part(worker), block.rows());
    tiling_.list_output_tiles(block, output_tiles_.part(worker));
    const Index submatrices = list_submatrices(tiling_.untiled, block, submatrices_.part(worker));

    for (Index number = task.panels.first; number < task.panels.end; ++number) {
      const ChannelBlock& panel = plan_.panels[number];
      const Index vectors = panel.output_vectors();
      const float* weights = panel_weights(number, worker);
      // During the GEMMs, fetch where this panel's outputs go, and part of the next block's inputs.
      PrefetchQueue queue = prefetcher_.empty_queue(worker);
      prefetcher_.enqueue_outputs(arrays_.output, block, panel.outputs, queue, worker);
      if (index + 1 < task.tile_blocks.end) {
        prefetcher_.enqueue_inputs(arrays_.input, tiling_.block(index + 1), input_channels,
                                   number - task.panels.first, task.panels.size(), queue, worker);
      }
      queue.spread_over(scheme_.size() * ceil_div(block.rows(), register_rows(vectors)));
      multiply_points(weights, vectors, submatrices, queue, worker);
      store_outputs(panel, block.rows(), worker);
    }
  }

  void multiply_points(const float* weights, Index vectors, Index submatrices, PrefetchQueue& queue,
                       Index worker) const {
    const Index width = vectors * kLanes, terms_per_tap = terms_ / tiling_.untiled.taps;
    const Pairs pairs = plan_.channels.inputs % 2 == 0 ? Pairs::kOfSteps : Pairs::kNone;
    for (Index point = 0; point < scheme_.size(); ++point) {
      for (Index index = 0; index < submatrices; ++index) {
        const auto [rows, taps] = submatrices_.part(worker)[index];
        const Index first_term = taps.first * terms_per_tap;
        const Gemm gemm{inputs_.at_point(point, worker),
                        tile_rows_.part(worker) + rows.first,
                        rows.size(),
                        term_steps_.part() + first_term,
                        taps.size() * terms_per_tap,
                        weights + point * weight_pitch_ + first_term * width,
                        &queue,
                        pairs};
        multiply_into(gemm, vectors, sums_.part(worker) + point * sum_pitch_ + rows.first * width,
                      false);
      }
    }
  }

  void store_outputs(const ChannelBlock& panel, Index rows, Index worker) const {
    const VoxelWriter output = arrays_.output.from_channel(panel.outputs.first);
    const Index width = panel.output_vectors() * kLanes;
    for (Index row = 0; row < rows; ++row) {
      scheme_.to_output(sums_.part(worker) + row * width, sum_pitch_, output,
                        output_tiles_.part(worker)[row], panel.outputs.size());
    }
  }

  const Plan& plan_;
  const Arrays arrays_;
  const Workers& workers_;
  const Tiling& tiling_ = plan_.tiling;
  const Scheme& scheme_ = *tiling_.scheme;
  const bool is_local_ = plan_.packing == WeightPacking::kLocal;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index terms_ = tiling_.terms(plan_.channels.inputs);
  const Index most_rows_ = tiling_.most_rows() + kRowSlack;
  // From point to point.
  const Index weight_pitch_ = spread(terms_ * plan_.widest_panel);
  const Index sum_pitch_ = spread(most_rows_ * plan_.widest_panel);

  // Local: one panel for each worker. Shared: every panel.
  const Scratch<> packed_weights_{scheme_.size() * weight_pitch_,
                                  is_local_ ? threads_ : Index(plan_.panels.size())};
  const Scratch<Index> term_steps_{terms_};
  // One part for each worker.
  const PackedInputs inputs_{tiling_, plan_.input, threads_};
  const Scratch<> sums_{scheme_.size() * sum_pitch_, threads_};
  const Scratch<Index> tile_rows_{most_rows_, threads_};
  const Scratch<VoxelTile> output_tiles_{most_rows_, threads_};
  const Scratch<Submatrix> submatrices_{tiling_.most_planes, threads_};
  const Prefetcher prefetcher_{tiling_, threads_};
};

}  // namespace

void run(const Plan& plan, const Arrays& arrays, const Workers& workers) {
  Forward(plan, arrays, workers).run();
}

}  // namespace layerkit::conv::winograd
