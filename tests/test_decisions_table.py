"""Each method's decisions, a way to remove each through a public hook, and the test that must then fail."""

import test_binary as binary
import test_crowd_callback as crowd
import test_curricula as curricula
import test_fine_tuning as tuning
import test_label_correction as labels
import test_mixmatch as mixmatch
import test_multi_label as multi_label
import test_pes as pes
import test_promix as promix
import test_robust_training as robust
import test_sop as sop
import test_transition_methods as transition
import test_two_networks as two
import torch

import lightning_noisy as ln
from lightning_noisy.testing._subject import plain_loss


def replaced(hook, stand_in):
    return lambda patch, method: patch.setattr(method, hook, stand_in)


def skipped(hook):
    return replaced(hook, lambda *_: None)


def altered(hook, change):
    """The hook still runs, with its side effects, but its result is changed."""

    def remove(patch, method):
        original = getattr(method, hook)
        patch.setattr(method, hook, lambda *args, **kwargs: change(original(*args, **kwargs)))

    return remove


def ignored(hook):
    return altered(hook, lambda _: None)


def plain(patch, method):
    """A module trains on the plain loss of every given label."""
    patch.setattr(method, "training_logits", ln.NoisyClassifier.training_logits)
    patch.setattr(method, "compute_loss", lambda module, step: step.objective(plain_loss(module, step)))


def by(test, **chosen):
    """A test, or those of its cases that have the chosen arguments."""
    return test, chosen


def caught(catcher, /, **removals):
    return {decision: (removal, catcher) for decision, removal in removals.items()}


NO_WARM_UP = altered("plan", lambda phases: phases[1:])
NO_UNFREEZING = altered("plan", lambda phases: [*phases[:-1], ln.Phase(phases[-1].name, frozen=phases[-2].frozen)])
ONE_NETWORK = replaced("forward", lambda module, inputs: module.model(inputs))
CLEAN_POSTERIOR = replaced("noisy_log_probs", ln.NoisyClassifier.noisy_log_probs)
NO_SWAP = altered("choose", lambda masks: masks[::-1])
NO_SELECTION = replaced("select", lambda module, losses, *_: losses.isfinite())
NO_RAMP = replaced("ramp_length", lambda *_: 0)
NO_REWEIGHTING = replaced("reweighted_losses", lambda module, step, columns: step.losses)

DECISIONS = {
    ln.CrowdCallback: caught(
        by(crowd.test_the_first_epoch_trains_on_the_posterior_of_the_answers_alone), target=ignored("target")
    )
    | caught(by(crowd.test_a_row_with_no_answer_is_not_trained_on), weight=ignored("weight")),
    ln.RobustLossCallback: caught(by(robust.test_a_robust_loss_takes_over_after_its_warm_up), loss=ignored("loss")),
    ln.RobustTrainingCallback: caught(
        by(robust.test_a_label_is_weighed_by_its_posterior_and_each_class_keeps_its_mass), weight=ignored("weight")
    )
    | caught(
        by(robust.test_a_probe_of_the_inputs_teaches_classes_that_the_network_knows_nothing_of),
        target=ignored("target"),
    ),
    ln.ELRCallback: caught(by(labels.test_elr_on_the_first_two_visits), penalty=ignored("penalty")),
    ln.ELRPlusModule: caught(
        by(labels.test_elr_plus_follows_its_recipe_written_out), compute_loss=plain, joint_prediction=ONE_NETWORK
    ),
    ln.JointOptimizationCallback: caught(
        by(labels.test_joint_optimisation_in_each_phase), target=ignored("target"), penalty=ignored("penalty")
    )
    | caught(
        by(labels.test_joint_optimisation_trains_on_the_mean_of_recent_predictions_and_keeps_the_last),
        warm_up=NO_WARM_UP,
    ),
    ln.SELFIECallback: caught(
        by(labels.test_selfie_trains_on_small_losses_and_on_the_latest_steady_predictions),
        target=ignored("target"),
        weight=ignored("weight"),
        warm_up=NO_WARM_UP,
    ),
    ln.SelfPacedCallback: caught(
        by(curricula.test_self_paced_learning_warms_up_and_then_trains_below_the_age), weight=ignored("weight")
    )
    | caught(
        by(curricula.test_quantile_pacing_admits_a_growing_share),
        stopping_at_the_clean_share=replaced("noise_rate", 0.0),
    ),
    ln.MentorNetModule: caught(
        by(curricula.test_the_predefined_curriculum_burns_in_follows_the_moving_quantile_and_ends_soft),
        compute_loss=plain,
        curriculum=altered("example_weights", torch.ones_like),
    ),
    ln.PESCallback: caught(
        by(pes.test_what_trains_and_what_is_reset_at_each_epoch, keep_frozen=False), unfreezing=NO_UNFREEZING
    )
    | caught(
        by(pes.test_the_last_phase_trains_on_examples_confident_over_two_visits_with_the_classes_balanced),
        weight=ignored("weight"),
    ),
    ln.PESSemiModule: caught(by(pes.test_pes_semi_stops_its_blocks_early_too), unfreezing=NO_UNFREEZING)
    | caught(by(mixmatch.test_pes_semi_follows_its_recipe_written_out), compute_loss=plain),
    ln.DivideMixModule: caught(
        by(mixmatch.test_dividemix_follows_its_recipe_written_out), joint_prediction=ONE_NETWORK, compute_loss=plain
    ),
    ln.CoTeachingModule: caught(
        by(two.test_co_teaching_drops_a_growing_share),
        compute_loss=plain,
        small_loss_selection=NO_SELECTION,
        forget_rate_ramp=NO_RAMP,
    )
    | caught(by(two.test_co_teaching_trains_each_network_on_the_others_picks), swap=NO_SWAP),
    ln.CoTeachingPlusModule: caught(
        by(two.test_co_teaching_plus_begins_as_co_teaching),
        warm_up=NO_WARM_UP,
        compute_loss=plain,
        small_loss_selection=NO_SELECTION,
        forget_rate_ramp=NO_RAMP,
    )
    | caught(
        by(two.test_co_teaching_plus_selects_among_the_disagreements),
        disagreement=altered("disagreement", torch.ones_like),
        swap=NO_SWAP,
    ),
    ln.DecouplingModule: caught(
        by(two.test_decoupling_trains_on_the_disagreements),
        compute_loss=plain,
        disagreement=altered("disagreement", torch.ones_like),
    ),
    ln.JoCoRModule: caught(
        by(two.test_jocor_drops_a_growing_share),
        compute_loss=plain,
        small_loss_selection=NO_SELECTION,
        forget_rate_ramp=NO_RAMP,
    ),
    ln.LossCorrectionCallback: caught(
        by(transition.test_the_callback_equals_the_loss_written_by_hand), loss=ignored("loss")
    )
    | caught(by(transition.test_reweighting_starts_from_a_network_trained_with_cross_entropy), warm_up=NO_WARM_UP),
    ln.DualTCallback: caught(
        by(transition.test_dual_t_corrects_by_the_worked_matrix_after_its_warm_up), loss=ignored("loss")
    ),
    ln.TRevisionModule: caught(
        by(
            transition.test_the_warm_up_is_followed_by_reweighting_and_validation_scores_the_noisy_posterior,
            kind=ln.TRevisionModule,
        ),
        noisy_validation=CLEAN_POSTERIOR,
        compute_loss=plain,
        reweighting=NO_REWEIGHTING,
    ),
    ln.PTDModule: caught(
        by(
            transition.test_the_warm_up_is_followed_by_reweighting_and_validation_scores_the_noisy_posterior,
            kind=ln.PTDModule,
        ),
        compute_loss=plain,
        reweighting=NO_REWEIGHTING,
    ),
    ln.VolMinNetModule: caught(by(transition.test_volminnet_matches_the_worked_values), compute_loss=plain)
    | caught(
        by(transition.test_volminnet_trains_and_validates_the_noisy_posterior_and_never_decays_its_matrix),
        noisy_validation=CLEAN_POSTERIOR,
    ),
    ln.BinaryNoisyClassifier: caught(by(binary.test_the_module_trains_on_the_worked_corrections), compute_loss=plain),
    ln.MultiLabelNoisyClassifier: caught(
        by(multi_label.test_the_loss_is_the_sum_of_each_observed_labels_unbiased_loss), compute_loss=plain
    ),
    ln.FineTuningModule: caught(
        by(tuning.test_the_targets_are_the_revised_prior_times_the_likelihood), compute_loss=plain
    )
    | caught(by(tuning.test_the_stage_that_validates_better_is_kept), keeps_frozen=skipped("end_validation"))
    | caught(
        by(tuning.test_batch_norm_keeps_its_statistics_and_the_rate_follows_the_weights),
        statistics=replaced("train", torch.nn.Module.train),
    ),
    ln.SOPCallback: caught(by(sop.test_the_loss_and_the_steps_of_u_and_v_on_the_worked_example), loss=ignored("loss"))
    | caught(by(sop.test_sop_plus_adds_consistency_and_balance), penalty=ignored("penalty")),
    ln.ProMixModule: caught(
        by(promix.test_promix_follows_its_recipe_written_out), compute_loss=plain, debiasing=skipped("end_epoch")
    ),
    ln.NoisyClassifier: caught(
        by(robust.test_a_module_trains_on_the_loss_it_is_given), given_loss=replaced("compute_loss", plain_loss)
    ),
}
