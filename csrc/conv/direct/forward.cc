// Runs the direct method. The GEMM's rows are outputs, and its steps are terms.
//
//   task: range of boxes, range of channel blocks
//     box
//       phase                packs the box's inputs, which stay in the second-level cache
//         channel block
//           K block of terms packs its weights, unless they are shared
//             panel          stays in the first-level cache while every row of the box passes
//               GEMM         adds to the partial sums; the last K block stores the outputs
#include "conv/direct/pack.h"
#include "scratch.h"

namespace layerkit::conv::direct {
namespace {

// So many rows are multiplied and then stored, while their sums are in the first-level cache.
constexpr Index kStoredRows = 24;

// The rows of a box for which some terms read more than the padding before and behind the volume.
// On two planes, that is two thirds of the work.
Range rows_reached(const PhaseTerms& phase, const Box& box, Range terms) {
  const Axis& depth = phase.input.phase.axes[1];
  const Index plane = box[2].size() * box[3].size(), per_tap = phase.offsets.size() / depth.taps;
  if (box[0].size() != 1) return {0, box[0].size() * box[1].size() * plane};
  const Index nearest = terms.first / per_tap * depth.dilation;
  const Index farthest = (terms.end - 1) / per_tap * depth.dilation;
  const Range planes = inside(depth.origin + box[1].first * depth.stride + farthest, depth.stride,
                              box[1].size(), depth.input_size + farthest - nearest);
  return {planes.first * plane, planes.end * plane};
}

class Forward {
 public:
  Forward(const Plan& plan, const Arrays& arrays, const Workers& workers)
      : plan_(plan), arrays_(arrays), workers_(workers) {}

  void run() const {
    const Index blocks = layout_.blocks.size();
    workers_.parallel_for(is_local_ ? 0 : blocks * plan_.phases.size(), [&](Index task, Index) {
      pack_shared_weights(plan_.phases[task / blocks], task % blocks);
    });
    workers_.parallel_for(plan_.tasks(), [&](Index index, Index worker) {
      const Plan::Task task = plan_.task(index);
      for (Index box = task.boxes.first; box < task.boxes.end; ++box) run_box(task, box, worker);
      arrays_.output.finish();
    });
  }

 private:
  // One phase of one box, for one channel block.
  struct Job {
    const PhaseTerms& phase;
    const Box& box;
    Index block, worker, rows;
  };

  void run_box(const Plan::Task& task, Index index, Index worker) const {
    const Range inputs = layout_.blocks[task.blocks.first].inputs;
    // While this box is multiplied, fetch the next one's inputs.
    PrefetchQueue queue(queues_.part(worker));
    if (!is_local_ && index + 1 < task.boxes.end) {
      const InputLayout& input = plan_.phases[0].input;
      enqueue_inputs(input, arrays_.input, plan_.boxes.box(index + 1, input.phase), inputs, queue);
      queue.spread_over(
          plan_.k_blocks * task.blocks.size() *
          layout_.register_tiles(layout_.blocks[task.blocks.first], most_rows_ - kRowSlack));
    }
    for (const PhaseTerms& phase : plan_.phases) {
      const Box box = plan_.boxes.box(index, phase.input.phase);
      const Index rows = list_rows(phase.input, box, worker);
      if (!phase.has_inputs_of_last) {
        pack_inputs(phase.input, arrays_.input, box, inputs, packed_inputs_.part(worker));
      }
      for (Index block = task.blocks.first; block < task.blocks.end; ++block) {
        for (Index k_block = 0; k_block < phase.k_blocks; ++k_block) {
          multiply_k_block({phase, box, block, worker, rows}, k_block, queue);
        }
      }
    }
  }

  WeightBlock weight_block(const PhaseTerms& phase, Index block, Index k_block) const {
    return {layout_, phase.input, layout_.blocks[block], phase.k_block(k_block)};
  }

  float* shared_weights(const PhaseTerms& phase, Index block, Range terms) const {
    return packed_weights_.part(block) + (phase.first + terms.first) * row_floats_;
  }

  void pack_shared_weights(const PhaseTerms& phase, Index block) const {
    for (Index k_block = 0; k_block < phase.k_blocks; ++k_block) {
      const WeightBlock weights = weight_block(phase, block, k_block);
      pack_weights(weights, arrays_.weights, shared_weights(phase, block, weights.terms));
    }
  }

  // Also queues the weights of the next K block.
  const float* pack_local_weights(const Job& job, Index k_block, PrefetchQueue& queue) const {
    float* packed = packed_weights_.part(job.worker);
    pack_weights(weight_block(job.phase, job.block, k_block), arrays_.weights, packed);
    if (k_block + 1 < job.phase.k_blocks) {
      enqueue_weights(weight_block(job.phase, job.block, k_block + 1), arrays_.weights, queue);
    }
    return packed;
  }

  Index list_rows(const InputLayout& input, const Box& box, Index worker) const {
    const Index rows = input.list_inputs(box, input_rows_.part(worker));
    input.list_outputs(box, output_rows_.part(worker));
    pad_rows(input_rows_.part(worker), rows);
    return rows;
  }

  void multiply_k_block(const Job& job, Index k_block, PrefetchQueue& queue) const {
    const ChannelBlock& block = layout_.blocks[job.block];
    const Range terms = job.phase.k_block(k_block);
    const bool is_first = k_block == 0, is_last = k_block + 1 == job.phase.k_blocks;
    // The first and the last K block must write every row.
    const Range rows =
        is_first || is_last ? Range{0, job.rows} : rows_reached(job.phase, job.box, terms);
    if (is_local_) queue = PrefetchQueue(queues_.part(job.worker));
    const float* weights = is_local_ ? pack_local_weights(job, k_block, queue)
                                     : shared_weights(job.phase, job.block, terms);
    if (is_local_) queue.spread_over(layout_.register_tiles(block, rows.size()));

    for (Index index = 0, panels = layout_.panels(block); index < panels; ++index) {
      const Panel panel = layout_.panel(block, index);
      const Index vectors = panel.columns.size();
      const Gemm gemm{packed_inputs_.part(job.worker) + panel.input_channel,
                      input_rows_.part(job.worker) + rows.first,
                      rows.size(),
                      job.phase.offsets.data() + terms.first,
                      terms.size(),
                      weights + panel.columns.first * terms.size() * kLanes,
                      &queue};
      float* sums = partial_sums_.part(job.worker) + panel.columns.first * most_rows_ * kLanes;
      if (is_last) {
        multiply_and_store(gemm, panel, sums, !is_first, output_rows_.part(job.worker));
      } else {
        layout_.multiply_into(gemm, panel, sums + rows.first * vectors * kLanes, !is_first);
      }
    }
  }

  void multiply_and_store(Gemm gemm, const Panel& panel, float* sums, bool add,
                          const Index* outputs) const {
    const Index vectors = panel.columns.size(), pitch = vectors * kLanes;
    const VoxelWriter& output = arrays_.output;
    for (Index left = gemm.row_count; left > 0; left -= kStoredRows) {
      gemm.row_count = std::min(left, kStoredRows);
      for (Index row = 0; output.reads() && row < gemm.row_count; ++row) {
        for (Index at = panel.outputs.first; at < panel.outputs.end; at += kLineFloats) {
          __builtin_prefetch(output.address(outputs[row] + at));
        }
      }
      layout_.multiply_into(gemm, panel, sums, add);
      for (Index row = 0; layout_.lanes == Lanes::kInputs && row < gemm.row_count; ++row) {
        float* own = sums + row * pitch;
        for (Index v = 0; v < vectors; ++v) own[v] = sum_lanes(load(own + v * kLanes));
      }
      output.write(outputs, gemm.row_count, panel.outputs, sums, pitch);
      gemm.rows += kStoredRows, outputs += kStoredRows;
      if (add) sums += kStoredRows * pitch;
    }
  }

  const Plan& plan_;
  const Arrays& arrays_;
  const Workers& workers_;
  const ChannelLayout& layout_ = plan_.layout;
  const bool is_local_ = plan_.packing == WeightPacking::kLocal;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index most_rows_ = volume(plan_.boxes.extents()) + kRowSlack;
  // Of one term's weights, or one output's sums, in all panels.
  const Index row_floats_ = layout_.most_columns * kLanes;

  // Local: one K block for each worker. Shared: all terms for each channel block.
  const Scratch<> packed_weights_{
      (is_local_ ? PhaseTerms::kBlockTerms : plan_.all_terms) * row_floats_,
      is_local_ ? threads_ : Index(layout_.blocks.size())};
  // One part for each worker.
  const Scratch<> packed_inputs_{plan_.packed_input_size + kLanes, threads_};
  const Scratch<> partial_sums_{most_rows_ * row_floats_, threads_};
  const Scratch<Index> input_rows_{most_rows_, threads_}, output_rows_{most_rows_, threads_};
  const Scratch<PrefetchQueue::Entry> queues_{PrefetchQueue::kCapacity, threads_};
};

}  // namespace

void run(const Plan& plan, const Arrays& arrays, const Workers& workers) {
  Forward(plan, arrays, workers).run();
}

}  // namespace layerkit::conv::direct
