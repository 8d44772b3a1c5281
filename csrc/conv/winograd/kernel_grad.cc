// Runs the kernel gradient by Winograd's method. The GEMMs' rows are terms, and their steps are
// tiles. The output's gradient is transformed in place of the weights.
//
//   task: slice, channel block  keeps its sums in the transformed domain
//     tile block                transforms its inputs
//       panel                   transforms the output's gradient
//         point                 one GEMM, which adds to the sums
//         term                  after the last tile block, transforms the sums back and stores them
#include "conv/slices.h"
#include "conv/winograd/pack.h"
#include "conv/winograd/prefetch.h"
#include "gemm/indirect.h"

namespace layerkit::conv::winograd {
namespace {

class KernelGradient {
 public:
  KernelGradient(const GradientPlan& plan, const GradientArrays& arrays, const Workers& workers)
      : plan_(plan), arrays_(arrays), workers_(workers) {}

  bool run() const {
    const Index blocks = plan_.blocks.size();
    workers_.parallel_for(plan_.tasks(), [&](Index index, Index worker) {
      const Index slice = index / blocks;
      const Task task{part_of(tiling_.blocks(), plan_.slices, slice),
                      plan_.blocks[index % blocks].inputs, plan_.panels[index % blocks],
                      gradient_.share(slice), worker};
      inputs_.list_terms(task.inputs.size(), term_rows_.part(worker));
      pad_rows(term_rows_.part(worker), tiling_.terms(task.inputs.size()));
      for (Index block = task.tile_blocks.first; block < task.tile_blocks.end && is_finite_;
           ++block) {
        run_tile_block(task, block);
      }
      finish_streaming();
    });
    if (is_finite_) gradient_.add_up(workers_);
    return is_finite_;
  }

 private:
  struct Task {
    Range tile_blocks, inputs;
    const std::vector<ChannelBlock>& panels;
    WeightWriter share;
    Index worker;
  };

  void run_tile_block(const Task& task, Index index) const {
    const TileBlock block = tiling_.block(index);
    const Index worker = task.worker, terms = tiling_.terms(task.inputs.size());
    const Pairs pairs = task.inputs.size() % 2 == 0 ? Pairs::kOfRows : Pairs::kNone;
    inputs_.pack(arrays_.input, block, task.inputs, task.inputs, worker);
    inputs_.list_tiles(block, tile_steps_.part(worker));
    tiling_.list_output_tiles(block, output_tiles_.part(worker));

    for (size_t number = 0; number < task.panels.size(); ++number) {
      const ChannelBlock& panel = task.panels[number];
      const Index vectors = panel.output_vectors();
      float* sums = sums_.part(worker) + number * panel_pitch_;
      // As [point][tile][output channel].
      for (Index tile = 0; tile < block.rows(); ++tile) {
        pack_output_gradient(scheme_, arrays_.output_gradient, output_tiles_.part(worker)[tile],
                             panel.outputs, packed_gradient_.part(worker) + tile * vectors * kLanes,
                             gradient_pitch_);
      }
      PrefetchQueue queue = enqueue_next(task, index, number);
      // One vector of columns may take two register tiles of rows at once.
      queue.spread_over(scheme_.size() *
                        ceil_div(terms, register_rows(vectors) * (vectors == 1 ? 2 : 1)));
      for (Index point = 0; point < scheme_.size(); ++point) {
        const Gemm gemm{inputs_.at_point(point, worker),
                        term_rows_.part(worker),
                        terms,
                        tile_steps_.part(worker),
                        block.rows(),
                        packed_gradient_.part(worker) + point * gradient_pitch_,
                        &queue,
                        pairs};
        multiply_into(gemm, vectors, {sums + point * sum_pitch_, vectors * kLanes},
                      index > task.tile_blocks.first);
      }
      if (index + 1 < task.tile_blocks.end) continue;
      // This panel is complete, and still in the cache.
      const WeightBlock weights{tiling_, plan_.channels, panel, {0, terms}};
      if (!unpack_weights(weights, sums, sum_pitch_, task.share)) is_finite_ = false;
    }
  }

  // The output's gradient for the next panel, and this panel's part of the next block's inputs, or
  // else where its sums will go.
  PrefetchQueue enqueue_next(const Task& task, Index block, Index panel) const {
    const Index panels = task.panels.size(), next_panel = (panel + 1) % panels;
    const Index its_block = next_panel > 0 ? block : block + 1;
    PrefetchQueue queue = prefetcher_.empty_queue(task.worker);
    if (its_block < task.tile_blocks.end) {
      prefetcher_.enqueue_outputs(arrays_.output_gradient, tiling_.block(its_block),
                                  task.panels[next_panel].outputs, queue, task.worker);
    }
    if (block + 1 < task.tile_blocks.end) {
      prefetcher_.enqueue_inputs(arrays_.input, tiling_.block(block + 1), task.inputs, panel,
                                 panels, queue, task.worker);
    } else if (task.share.reads()) {
      const Range terms{0, tiling_.terms(task.inputs.size())};
      enqueue_weights({tiling_, plan_.channels, task.panels[panel], terms}, task.share, queue);
    }
    return queue;
  }

  const GradientPlan& plan_;
  const GradientArrays& arrays_;
  const Workers& workers_;
  const Tiling& tiling_ = plan_.tiling;
  const Scheme& scheme_ = *tiling_.scheme;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index most_rows_ = tiling_.terms(plan_.most_inputs) + kRowSlack;
  // From point to point.
  const Index sum_pitch_ = spread(most_rows_ * plan_.widest_panel);
  const Index gradient_pitch_ = spread(tiling_.most_rows() * plan_.widest_panel);
  // From the sums of one panel to those of the next.
  const Index panel_pitch_ = scheme_.size() * sum_pitch_;

  const SlicedGradient gradient_{arrays_.weight_gradient, plan_.slices};
  // One part for each worker.
  const PackedInputs inputs_{tiling_, plan_.input, threads_};
  const Scratch<> sums_{plan_.most_panels * panel_pitch_, threads_};
  const Scratch<> packed_gradient_{scheme_.size() * gradient_pitch_, threads_};
  const Scratch<Index> term_rows_{most_rows_, threads_}, tile_steps_{tiling_.most_rows(), threads_};
  const Scratch<VoxelTile> output_tiles_{tiling_.most_rows(), threads_};
  const Prefetcher prefetcher_{tiling_, threads_};
  mutable std::atomic<bool> is_finite_{true};
};

}  // namespace

bool run(const GradientPlan& plan, const GradientArrays& arrays, const Workers& workers) {
  return KernelGradient(plan, arrays, workers).run();
}

}  // namespace layerkit::conv::winograd
