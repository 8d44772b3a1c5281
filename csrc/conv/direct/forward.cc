// Runs the direct method. The GEMM's rows are outputs, and its steps are terms.
//
//   task: range of boxes, range of channel blocks
//     box
//       phase                packs the box's inputs, which stay in the second-level cache
//         channel block
//           K block of terms packs its weights, unless they are shared
//             panels         stay in the first-level cache while every row of the box passes
//               GEMM         adds to the partial sums; the last K block stores the outputs
#include "conv/direct/pack.h"
#include "scratch.h"

namespace layerkit::conv::direct {
namespace {

// So many rows are multiplied and then stored, while their sums are in the first-level cache.
constexpr Index kStoredRows = 24;
// So many floats of a box's inputs stay in the second-level cache from block to block, and so many
// of shared weights from box to box.
constexpr Index kCachedInputs = 64 << 10;
constexpr Index kCachedWeights = 32 << 10;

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

WeightBlock weight_block(const Plan& plan, const PhaseTerms& phase, Index block, Index k_block) {
  return {plan.layout, phase.input, plan.layout.blocks[block], phase.k_block(k_block)};
}

class Forward {
 public:
  Forward(const Plan& plan, const Arrays& arrays, const float* shared, const Workers& workers)
      : plan_(plan), arrays_(arrays), shared_(shared), workers_(workers) {}

  void run() const {
    workers_.parallel_for(plan_.tasks(), [&](Index index, Index worker) {
      const Plan::Task task = plan_.task(index);
      for (Index box = task.boxes.first; box < task.boxes.end; ++box) run_box(task, box, worker);
      arrays_.output.finish();
    });
  }

 private:
  // One phase of one box, for one channel block. `blocks_end` is that of its task.
  struct Job {
    const PhaseTerms& phase;
    const Box& box;
    Index block, blocks_end, worker, rows;
  };

  void run_box(const Plan::Task& task, Index index, Index worker) const {
    const ChannelBlock& first = layout_.blocks[task.blocks.first];
    // While this box is multiplied, fetch the next one's inputs.
    PrefetchQueue queue(queues_.part(worker));
    if (shared_ && !streams_inputs_ && index + 1 < plan_.boxes.count()) {
      const InputLayout& input = plan_.phases[0].input;
      enqueue_inputs(input, arrays_.input, plan_.boxes.box(index + 1, input.phase), first.inputs,
                     queue);
      queue.spread_over(plan_.k_blocks * task.blocks.size() *
                        layout_.register_tiles(first, most_rows_));
    }
    // A thread's next task often has other outputs of the same inputs.
    const std::array<Index, 3> inputs{index, first.inputs.first, first.inputs.end};
    const bool are_packed = std::exchange(packed_last_[worker], inputs) == inputs &&
                            plan_.phases.size() == 1 && layout_.lanes != Lanes::kGroups;
    for (const PhaseTerms& phase : plan_.phases) {
      const Box box = plan_.boxes.box(index, phase.input.phase);
      const Index rows = list_rows(phase.input, box, worker);
      if (!in_place_ && !are_packed && !phase.has_inputs_of_last) {
        pack_inputs(layout_, phase.input, arrays_.input, box, first, packed_inputs_.part(worker));
      }
      for (Index block = task.blocks.first; rows > 0 && block < task.blocks.end; ++block) {
        for (Index k_block = 0; k_block < phase.k_blocks; ++k_block) {
          multiply_k_block({phase, box, block, task.blocks.end, worker, rows}, k_block, queue);
        }
      }
    }
  }

  // Also queues the weights of the next K block.
  const float* pack_local_weights(const Job& job, Index k_block, PrefetchQueue& queue) const {
    float* packed = local_weights_.part(job.worker);
    pack_weights(weight_block(plan_, job.phase, job.block, k_block), arrays_.weights, packed);
    const bool is_last = k_block + 1 == job.phase.k_blocks;
    if (job.block + is_last < job.blocks_end) {
      enqueue_weights(
          weight_block(plan_, job.phase, job.block + is_last, is_last ? 0 : k_block + 1),
          arrays_.weights, queue);
    }
    return packed;
  }

  Index list_rows(const InputLayout& input, const Box& box, Index worker) const {
    Index* const rows = input_rows_.part(worker);
    input.list_outputs(box, output_rows_.part(worker));
    return in_place_ ? input.list_unpacked_inputs(box, rows) : input.list_inputs(box, rows);
  }

  void multiply_k_block(const Job& job, Index k_block, PrefetchQueue& queue) const {
    const ChannelBlock& block = layout_.blocks[job.block];
    const Range terms = job.phase.k_block(k_block);
    const bool is_first = k_block == 0, is_last = k_block + 1 == job.phase.k_blocks;
    // The first and the last K block must write every row.
    const Range rows =
        is_first || is_last ? Range{0, job.rows} : rows_reached(job.phase, job.box, terms);
    if (!shared_ || streams_inputs_) queue = PrefetchQueue(queues_.part(job.worker));
    const float* weights = shared_ ? shared_ + plan_.weights_offset(job.phase, job.block, terms)
                                   : pack_local_weights(job, k_block, queue);
    if (streams_inputs_ && job.block + is_last < job.blocks_end) {
      const Range next = job.phase.k_block(is_last ? 0 : k_block + 1);
      for (Index row = 0; row < job.rows; ++row) {
        const Index first = input_rows_.part(job.worker)[row] + block.inputs.first + next.first;
        queue.add_matrix(arrays_.input, first, 1, 0, next.size(), 1);
      }
    }
    if (!shared_ || streams_inputs_) queue.spread_over(layout_.register_tiles(block, rows.size()));
    const float* inputs =
        in_place_ ? in_place_ + block.inputs.first : packed_inputs_.part(job.worker);
    const Gemm gemm{inputs,       input_rows_.part(job.worker) + rows.first,
                    rows.size(),  job.phase.offsets.data() + terms.first,
                    terms.size(), weights,
                    &queue};

    // Panels of few terms go together, so that their outputs are stored in longer runs.
    const Index panels = layout_.panels(block);
    const bool is_whole = is_first && is_last && layout_.lanes != Lanes::kInputs;
    const Index together =
        is_whole ? PhaseTerms::kBlockTerms / std::max<Index>(terms.size(), 1) : 1;
    for (Index index = 0; index < panels; index += together) {
      const Range own{index, std::min(index + together, panels)};
      const Range columns = layout_.panels(block, own).columns;
      if (shared_ && plan_.shared_weights_size() > kCachedWeights) {
        queue.put_first(weights + columns.end * terms.size() * kLanes,
                        columns.size() * terms.size() * kLanes,
                        own.size() * rows.size() / kUsualRegisterRows);
      }
      const Matrix sums{
          partial_sums_.part(job.worker) + (is_whole ? 0 : columns.first * most_rows_ * kLanes),
          columns.size() * kLanes};
      if (is_last) {
        multiply_and_store(job, gemm, own, sums, !is_first);
      } else {
        const Panel panel = layout_.panel(block, index);
        layout_.multiply_into(of_panel(gemm, panel), panel, sums.from(rows.first), !is_first);
      }
    }
  }

  static Gemm of_panel(Gemm gemm, const Panel& panel) {
    gemm.a += panel.input_channel;
    gemm.b += panel.columns.first * gemm.step_count * kLanes;
    return gemm;
  }

  void multiply_and_store(const Job& job, Gemm gemm, Range panels, Matrix sums, bool add) const {
    const ChannelBlock& block = layout_.blocks[job.block];
    const VoxelWriter& output = arrays_.output;
    const Index* outputs = output_rows_.part(job.worker);
    Panel each[kMostBlockOutputs / kLanes];
    for (Index index = 0; index < panels.size(); ++index) {
      each[index] = layout_.panel(block, panels.first + index);
    }
    const Panel all = layout_.panels(block, panels);

    for (Index left = gemm.row_count; left > 0; left -= gemm.row_count) {
      // A few last rows would make a low tile.
      gemm.row_count = left < kStoredRows + kUsualRegisterRows ? left : kStoredRows;
      for (const Panel* panel = each; panel < each + panels.size(); ++panel) {
        for (Index at = round_up(panel->outputs.first - all.outputs.first, kLineFloats) +
                        all.outputs.first;
             output.reads() && at < panel->outputs.end; at += kLineFloats) {
          for (Index row = 0; row < gemm.row_count; ++row) {
            __builtin_prefetch(output.address(outputs[row] + at));
          }
        }
        const Matrix own = sums.from(0, panel->columns.first - all.columns.first);
        layout_.multiply_into(of_panel(gemm, *panel), *panel, own, add);
      }
      for (Index row = 0; layout_.lanes == Lanes::kInputs && row < gemm.row_count; ++row) {
        float* own = sums.row(row);
        for (Index v = 0; v < all.columns.size(); ++v) own[v] = sum_lanes(load(own + v * kLanes));
      }
      output.write(outputs, gemm.row_count, all.outputs, sums.data, sums.pitch);
      gemm.rows += gemm.row_count, outputs += gemm.row_count;
      if (add) sums = sums.from(gemm.row_count);
    }
  }

  const Plan& plan_;
  const Arrays& arrays_;
  // Null if the weights are local.
  const float* const shared_;
  const Workers& workers_;
  const ChannelLayout& layout_ = plan_.layout;
  const float* const in_place_ = plan_.may_read_in_place ? arrays_.input.in_place() : nullptr;
  // A box's inputs outgrow the cache, so each K block fetches those of the next.
  const bool streams_inputs_ = in_place_ && plan_.packed_input_size > kCachedInputs;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index most_rows_ = volume(plan_.boxes.extents());
  // Of one term's weights, or one output's sums, in all panels.
  const Index row_floats_ = layout_.most_columns * kLanes;

  // One part for each worker.
  const Scratch<> local_weights_{shared_ ? 0 : PhaseTerms::kBlockTerms * row_floats_, threads_};
  const Scratch<> packed_inputs_{in_place_ ? 0 : plan_.packed_input_size + kLanes, threads_};
  const Scratch<> partial_sums_{most_rows_ * row_floats_, threads_};
  const Scratch<Index> input_rows_{most_rows_, threads_}, output_rows_{most_rows_, threads_};
  const Scratch<PrefetchQueue::Entry> queues_{PrefetchQueue::kRoom, threads_};
  // The box and the channels that each worker has packed.
  mutable std::vector<std::array<Index, 3>> packed_last_{size_t(threads_), {-1, 0, 0}};
};

}  // namespace

void pack_shared_weights(const Plan& plan, const WeightReader& weights, float* packed,
                         const Workers& workers) {
  const Index blocks = plan.layout.blocks.size();
  workers.parallel_for(blocks * plan.phases.size(), [&](Index task, Index) {
    const PhaseTerms& phase = plan.phases[task / blocks];
    for (Index k_block = 0; k_block < phase.k_blocks; ++k_block) {
      const WeightBlock block = weight_block(plan, phase, task % blocks, k_block);
      pack_weights(block, weights, packed + plan.weights_offset(phase, task % blocks, block.terms));
    }
  });
}

void run(const Plan& plan, const Arrays& arrays, const float* shared, const Workers& workers) {
  Forward(plan, arrays, shared, workers).run();
}

}  // namespace layerkit::conv::direct
