// Runs the kernel gradient by the direct method. The GEMM's rows are terms, and its steps are
// voxels. The output's gradient is packed in place of the weights.
//
//   task: slice, channel block  keeps its sums in the second-level cache until its end
//     box                       packs the box's inputs
//       K block of voxels
//         panel                 packs the output's gradient, into the first-level cache
//           GEMM                adds to the sums
#include "conv/direct/pack.h"
#include "conv/slices.h"
#include "scratch.h"

namespace layerkit::conv::direct {
namespace {

class KernelGradient {
 public:
  KernelGradient(const GradientPlan& plan, const GradientArrays& arrays, const Workers& workers)
      : plan_(plan), arrays_(arrays), workers_(workers) {}

  void run() const {
    const Index blocks = layout_.blocks.size();
    workers_.parallel_for(plan_.tasks(), [&](Index task, Index worker) {
      run_task(task / blocks, layout_.blocks[task % blocks], worker);
    });
    gradient_.add_up(workers_);
  }

 private:
  void run_task(Index slice, const ChannelBlock& block, Index worker) const {
    const Index terms = layout_.list_terms(input_, block, term_rows_.part(worker));
    pad_rows(term_rows_.part(worker), terms);
    const WeightBlock weights{layout_, input_, block, {0, terms}};
    const Range boxes = part_of(plan_.boxes.count(), plan_.slices, slice);
    for (Index index = boxes.first; index < boxes.end; ++index) {
      const Box box = plan_.boxes.box(index, input_.phase);
      pack_inputs(layout_, input_, arrays_.input, box, block, packed_inputs_.part(worker));
      // While this box is multiplied, fetch the next one, or else where the sums will go.
      PrefetchQueue queue(queues_.part(worker));
      if (index + 1 < boxes.end) {
        const Box next = plan_.boxes.box(index + 1, input_.phase);
        enqueue_inputs(input_, arrays_.input, next, block.inputs, queue);
        enqueue_output_gradient(input_.phase, arrays_.output_gradient, next, block.outputs, queue);
      } else if (gradient_.share(slice).reads()) {
        enqueue_weights(weights, gradient_.share(slice), queue);
      }
      multiply_box(box, block, terms, index == boxes.first, queue, worker);
    }
    unpack_weights(weights, sums_.part(worker), panel_rows_, gradient_.share(slice));
    finish_streaming();
  }

  void multiply_box(const Box& box, const ChannelBlock& block, Index terms, bool is_first,
                    PrefetchQueue& queue, Index worker) const {
    Index *inputs = input_steps_.part(worker), *outputs = output_steps_.part(worker);
    const Index voxels = input_.list_inputs(box, inputs);
    input_.list_outputs(box, outputs);
    const Index k_blocks = ceil_div(voxels, GradientPlan::kBlockVoxels);
    queue.spread_over(layout_.register_tiles(block, k_blocks * terms));
    for (Index k_block = 0; k_block < k_blocks; ++k_block) {
      const Range steps = part_of(voxels, k_blocks, k_block);
      for (Index index = 0, panels = layout_.panels(block); index < panels; ++index) {
        const Panel panel = layout_.panel(block, index);
        float* packed = packed_gradient_.part(worker);
        pack_output_gradient(layout_, panel.outputs, arrays_.output_gradient,
                             {outputs, box[3].size(), input_.phase.axes[3].output_pitch}, steps,
                             packed);
        const Gemm gemm{packed_inputs_.part(worker) + panel.input_channel,
                        term_rows_.part(worker),
                        terms,
                        inputs + steps.first,
                        steps.size(),
                        packed,
                        &queue};
        float* sums = sums_.part(worker) + panel.columns.first * panel_rows_ * kLanes;
        layout_.multiply_into(gemm, panel, {sums, panel.columns.size() * kLanes},
                              !is_first || k_block > 0);
      }
    }
  }

  const GradientPlan& plan_;
  const GradientArrays& arrays_;
  const Workers& workers_;
  const ChannelLayout& layout_ = plan_.layout;
  const InputLayout& input_ = plan_.input;
  const Index threads_ = workers_.count(plan_.tasks());
  const Index panel_rows_ = input_.phase.taps() * layout_.most_terms_per_tap + kRowSlack;
  const Index most_voxels_ = volume(plan_.boxes.extents());

  const SlicedGradient gradient_{arrays_.weight_gradient, plan_.slices};
  // One part for each worker.
  const Scratch<> packed_inputs_{input_.size() + kLanes, threads_};
  const Scratch<> packed_gradient_{GradientPlan::kBlockVoxels * kMostPanelVectors * kLanes,
                                   threads_};
  const Scratch<> sums_{panel_rows_ * layout_.most_columns * kLanes, threads_};
  const Scratch<Index> term_rows_{panel_rows_, threads_};
  const Scratch<Index> input_steps_{most_voxels_, threads_}, output_steps_{most_voxels_, threads_};
  const Scratch<PrefetchQueue::Entry> queues_{PrefetchQueue::kRoom, threads_};
};

}  // namespace

void run(const GradientPlan& plan, const GradientArrays& arrays, const Workers& workers) {
  KernelGradient(plan, arrays, workers).run();
}

}  // namespace layerkit::conv::direct
