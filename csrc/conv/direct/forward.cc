// Runs the direct method. The GEMM's rows are outputs, and its steps are terms.
//
//   task: box, channel block
//     phase               packs the box's inputs, which stay in the second-level cache
//       K block of terms  packs its weights, unless they are shared
//         panel           stays in the first-level cache while every row of the box passes
//           GEMM          adds to the partial sums; the last K block stores the outputs
#include "conv/direct/pack.h"
#include "scratch.h"

namespace layerkit::conv::direct {
namespace {

// Where the last K block of a panel goes.
struct Destination {
  // From the panel's first channel, with so many channels left in the block.
  VoxelWriter output;
  Index channels;
  // The offset of each row in the output.
  const Index* rows;
  // Those of the earlier K blocks, if there are any.
  const float* partial_sums;
};

template <int kVectors, Lanes kLanesHold>
void multiply_and_store(const Gemm& gemm, const Destination to) {
  multiply<kVectors, kLanesHold != Lanes::kOutputs>(
      gemm, [to](Index row, Index v, Vec sum) LAYERKIT_INLINE_LAMBDA {
        if (to.partial_sums) sum += load(to.partial_sums + (row * kVectors + v) * kLanes);
        if constexpr (kLanesHold == Lanes::kInputs) {
          to.output.store_one(to.rows[row], v, sum_lanes(sum));
        } else {
          const Index count = v + 1 < kVectors ? kLanes : to.channels - v * kLanes;
          to.output.vector(v * kLanes).store(to.rows[row], sum, count);
        }
      });
}

void multiply_and_store(Lanes lanes, const Gemm& gemm, Index vectors, const Destination& to) {
  if (lanes == Lanes::kGroups) return multiply_and_store<1, Lanes::kGroups>(gemm, to);
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    lanes == Lanes::kInputs ? multiply_and_store<width, Lanes::kInputs>(gemm, to)
                            : multiply_and_store<width, Lanes::kOutputs>(gemm, to);
  });
}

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
    workers_.parallel_for(plan_.tasks(), [&](Index task, Index worker) {
      for (const PhaseTerms& phase : plan_.phases) {
        const Box box = plan_.boxes.box(task / blocks, phase.input.phase);
        const Job job{phase, box, task % blocks, worker, list_rows(phase.input, box, worker)};
        pack_inputs(phase.input, arrays_.input, box, layout_.blocks[job.block].inputs,
                    packed_inputs_.part(worker));
        for (Index k_block = 0; k_block < phase.k_blocks; ++k_block) multiply_k_block(job, k_block);
      }
    });
  }

 private:
  // One phase of a task.
  struct Job {
    const PhaseTerms& phase;
    const Box& box;
    Index block, worker, rows;
  };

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
    pad_rows(output_rows_.part(worker), rows);
    return rows;
  }

  void multiply_k_block(const Job& job, Index k_block) const {
    const ChannelBlock& block = layout_.blocks[job.block];
    const Range terms = job.phase.k_block(k_block);
    const bool is_first = k_block == 0, is_last = k_block + 1 == job.phase.k_blocks;
    // The first and the last K block must write every row.
    const Range rows =
        is_first || is_last ? Range{0, job.rows} : rows_reached(job.phase, job.box, terms);
    PrefetchQueue queue(queues_.part(job.worker));
    const float* weights = is_local_ ? pack_local_weights(job, k_block, queue)
                                     : shared_weights(job.phase, job.block, terms);
    if (is_local_) queue.spread_over(layout_.register_tiles(block, rows.size()));

    for (Index index = 0, panels = layout_.panels(block); index < panels; ++index) {
      const Panel panel = layout_.panel(block, index);
      const Index vectors = panel.columns.size();
      // Whole register tiles, so that the last one stays inside the padded rows.
      const Index first_row = rows.first / register_rows(vectors) * register_rows(vectors);
      const Gemm gemm{packed_inputs_.part(job.worker) + panel.input_channel,
                      input_rows_.part(job.worker) + first_row,
                      rows.end - first_row,
                      job.phase.offsets.data() + terms.first,
                      terms.size(),
                      weights + panel.columns.first * terms.size() * kLanes,
                      is_local_ ? &queue : nullptr};
      float* sums = partial_sums_.part(job.worker) + panel.columns.first * most_rows_ * kLanes;
      if (is_last) {
        multiply_and_store(layout_.lanes, gemm, vectors,
                           {arrays_.output.from_channel(panel.output_channel),
                            block.outputs.end - panel.output_channel, output_rows_.part(job.worker),
                            is_first ? nullptr : sums});
      } else {
        layout_.multiply_into(gemm, panel, sums + first_row * vectors * kLanes, !is_first);
      }
    }
  }

  const Plan& plan_;
  const Arrays arrays_;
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
