"""Each method's decisions, a patch that removes just that one, and the test that must then fail.

A target is an attribute of the method, or a dotted path within the package.
"""

import inspect
import pkgutil

import test_aggregate as aggregate
import test_binary as binary
import test_checked as checked
import test_crowd_callback as crowd
import test_curricula as curricula
import test_decisions_audit as audit
import test_fine_tuning as tuning
import test_label_correction as labels
import test_mixmatch as mixmatch
import test_multi_label as multi_label
import test_pes as pes
import test_position_methods as positions
import test_probe as probing
import test_promix as promix
import test_robust_training as robust
import test_sop as sop
import test_transition_methods as transition
import test_two_networks as two
import torch

import lightning_noisy as ln
from lightning_noisy.testing._subject import plain_loss


def locate(method, target):
    path, _, name = target.rpartition(".")
    return (pkgutil.resolve_name(f"lightning_noisy.{path}") if path else method), name


def replaced(target, stand_in):
    return lambda patch, method: patch.setattr(*locate(method, target), stand_in)


def skipped(target):
    return replaced(target, lambda *_: None)


def altered(target, change):
    """The function still runs, with its side effects, but its result is changed."""

    def remove(patch, method):
        original = getattr(*locate(method, target))
        patch.setattr(*locate(method, target), lambda *args, **kwargs: change(original(*args, **kwargs)))

    return remove


def ignored(hook):
    return altered(hook, lambda _: None)


def edited(target, old, new):
    """For a step that has no function of its own: compile the function anew, with one expression changed."""

    def remove(patch, method):
        function = inspect.unwrap(getattr(*locate(method, target)))
        source, name = inspect.getsource(function), function.__name__
        if source.count(old) != 1:
            raise LookupError(f"{function.__qualname__} holds {old!r} {source.count(old)} times. Update the removal.")
        # A method is compiled within a class, which its super() needs.
        code = compile(
            "class _:\n" * source.startswith(" ") + source.replace(old, new), inspect.getfile(function), "exec"
        )
        while code.co_name != name:
            code = next(inner for inner in code.co_consts if inspect.iscode(inner) and inner.co_name in ("_", name))
        patch.setattr(function, "__code__", code)

    return remove


def together(*removals):
    return lambda patch, method: [removal(patch, method) for removal in removals]


def plain(patch, method):
    """A module trains on the plain loss of every given label."""
    patch.setattr(method, "training_logits", ln.NoisyClassifier.training_logits)
    patch.setattr(method, "compute_loss", lambda module, step: step.objective(plain_loss(module, step)))


def by(test, **chosen):
    """A test, or those of its cases that have the chosen arguments."""
    return test, chosen


def caught(catcher, /, **removals):
    return {decision: (removal, catcher) for decision, removal in removals.items()}


def identity(matrix):
    return torch.eye(len(matrix)).to(matrix)


def uncorrected(given, *_):
    return given, 1 - given


NO_WARM_UP = altered("plan", lambda phases: phases[1:])
ONE_NETWORK = replaced("forward", lambda module, inputs: module.model(inputs))
CLEAN_POSTERIOR = replaced("noisy_log_probs", ln.NoisyClassifier.noisy_log_probs)
NO_ESTIMATE = altered("parts.TransitionEstimator.estimate", identity)
NO_SWAP = altered("choose", lambda masks: masks[::-1])
NO_SLACK = edited("with_slack", "+ self.slack", "+ 0 * self.slack")
NO_RATES = altered("parts._flip_rates.estimate_flip_rates", lambda found: (0 * found[0], found[1]))
NO_PAUSE = edited("modules.FlipClassifier.compute_loss", "if self.non_negative", "if False")
SMALL_LOSSES = {
    "compute_loss": plain,
    "small_loss_selection": replaced("select", lambda module, losses, *_: losses.isfinite()),
    "forget_rate_ramp": replaced("ramp_length", lambda *_: 0),
}
BLOCKS = {
    "freezing": replaced("parts._progressive._outside", lambda *_: []),
    "reinitialisation": skipped("parts.ProgressiveBlocks.restart"),
    "unfreezing": altered("plan", lambda phases: [*phases[:-1], ln.Phase(phases[-1].name, frozen=phases[-2].frozen)]),
}
CONFIDENT = {
    "confident_selection": edited("parts.ConfidentExamples.choose", "> 0", "> -9"),
    "class_weights": altered("parts._confident.balancing_weights", torch.ones_like),
}
MIXMATCH = {
    "compute_loss": plain,
    "two_views": edited("parts.MixMatch.guess", ".mean(0)", "[0]"),
    "mixup": replaced("parts._mixing.mixup", lambda generator, alpha, valid, *tensors: tensors),
    "larger_share": edited("parts._mixing.mixup", "min(draw, 1 - draw)", "1 - draw"),
    "unlabelled_loss": edited("parts.MixMatch.terms", "self._unlabelled_weight", "0"),
    "unlabelled_ramp": edited("parts.MixMatch.ramp_up", "/ ramp", "+ 1"),
    "mean_of_each_side": replaced(
        "parts.MixMatch.balance", lambda terms, mask, _: terms[:, 0].where(mask, terms[:, 1])
    ),
}
REWEIGHTING = {
    "compute_loss": plain,
    "warm_up": edited("compute_loss", 'self.phase.name == "warm-up"', "False"),
    "reweighting": replaced("reweighted_losses", lambda module, step, columns: step.losses),
}
PHASES = transition.test_each_phase_starts_from_the_best_epoch_before_it_and_only_revision_moves_the_slack
REWEIGHTS = transition.test_the_warm_up_is_followed_by_reweighting_and_validation_scores_the_noisy_posterior
BY_HAND = transition.test_the_callback_equals_the_loss_written_by_hand
CORRECTS = binary.test_the_module_trains_on_the_worked_corrections
UNLABELLED = binary.test_positive_unlabelled_data_gives_the_populations_boundary

DECISIONS = {
    ln.NoisyClassifier: caught(
        by(robust.test_a_module_trains_on_the_loss_it_is_given),
        given_loss=edited("_training_objective", "base_loss(self.loss)", "base_loss()"),
    ),
    ln.CrowdCallback: caught(
        by(crowd.test_the_first_epoch_trains_on_the_posterior_of_the_answers_alone),
        target=ignored("target"),
        soft_consensus=edited("parts.CrowdPosterior._store", "crowd.posterior(rows)", "(9 * crowd.posterior(rows))"),
    )
    | caught(
        by(crowd.test_later_targets_join_the_answers_to_what_the_inputs_say),
        prior=edited("parts.CrowdPosterior._revise", "self._with_predictions()", "self._taught"),
        likelihood=edited("posterior._crowd.Crowd.posterior", " + self.likelihoods(rows)", ""),
    )
    | caught(
        by(crowd.test_the_model_tells_two_annotators_apart_where_they_cannot),
        refitting_the_annotators=edited("posterior._crowd.Crowd.given", "if self.rules:", "if True:"),
    )
    | caught(
        by(crowd.test_a_single_answer_counts_for_what_its_annotator_is_worth),
        single_answers=skipped("parts.CrowdPosterior._lifts"),
    )
    | caught(by(crowd.test_a_row_with_no_answer_is_not_trained_on), weight=ignored("weight"))
    | caught(
        by(aggregate.test_annotators_with_few_answers_are_pulled_toward_the_crowd),
        pull=replaced("posterior._annotators._toward_the_crowd", lambda counts: counts + 1e-6),
    )
    | caught(
        by(aggregate.test_many_answers_count_for_less_than_independent_ones),
        correlation=replaced("posterior._annotators._CORRELATION", 0),
    )
    | caught(
        by(aggregate.test_the_prior_does_not_starve_a_class_that_the_crowd_overlooks),
        even_shares=edited("posterior._crowd.Crowd._evened", "1 - shrinkage", "1"),
    )
    | caught(
        by(aggregate.test_weak_features_do_not_overrule_single_answers_that_are_right),
        weak_prior=replaced("posterior._crowd._LEAST_SURE", 1.0),
    )
    | caught(
        by(aggregate.test_a_broad_rule_gives_way_to_narrow_ones),
        breadth=edited("posterior._crowd.fit_rules", "pull, worth =", "expected[:] = most[:] = 0.9; pull, worth ="),
    )
    | caught(
        by(aggregate.test_a_rules_silence_counts_against_its_class), silence=replaced("posterior._rules._SILENCE", 0)
    )
    | caught(
        by(aggregate.test_copies_of_a_rule_share_one_vote),
        copies=altered("posterior._rules._copies", lambda own: 0 * own + 1),
    )
    | caught(
        by(aggregate.test_a_rule_that_the_others_contradict_loses_their_trust),
        precision=replaced("posterior._rules._STEPS", 0),
    )
    | caught(
        by(aggregate.test_a_class_with_few_rules_gets_the_share_that_their_votes_show),
        revised_shares=replaced("posterior._rules._revised", lambda _, lifts, prior: prior / prior.sum()),
    ),
    ln.RobustLossCallback: caught(
        by(robust.test_a_robust_loss_takes_over_after_its_warm_up),
        loss=ignored("loss"),
        warm_up=edited("loss", "self.warmup_epochs", "0"),
    ),
    ln.RobustTrainingCallback: caught(
        by(robust.test_a_label_is_weighed_by_its_posterior_and_each_class_keeps_its_mass),
        weight=ignored("weight"),
        likelihood_of_the_label=altered("posterior._disputes.Confusion.likelihoods", torch.ones_like),
        class_mass=edited("posterior._trust.Predictions.targets", "masses *=", "_ ="),
    )
    | caught(
        by(robust.test_the_prior_is_a_moving_average_and_strength_sets_its_power),
        recent_predictions=replaced("parts._label_posterior.RECENT_RATE", 1.0),
    )
    | caught(by(robust.test_a_young_network_needs_more_evidence), youth=replaced("posterior._trust.YOUTH", 0))
    | caught(
        by(robust.test_disputes_that_gather_where_the_network_is_unsure_are_its_own_mistakes),
        evidence=replaced("posterior._disputes.Disputes.evidence", 1.0),
    )
    | caught(
        by(robust.test_a_probe_of_the_inputs_teaches_classes_that_the_network_knows_nothing_of),
        target=ignored("target"),
        probe=replaced("parts._probing.rows_to_fit", lambda *_: 0),
    )
    | caught(
        by(robust.test_clean_labels_that_a_probe_cannot_read_and_a_network_is_slow_to_learn_are_left_alone),
        likelier_with_noise=replaced("posterior._trust.LEAST_GAIN", -1e9),
        only_the_probe_vouches_for_a_table=replaced("parts.NoiseTracker._verdict_on_table", None),
    )
    | caught(
        by(robust.test_disputes_are_reported_as_certain_noise_only_if_the_network_has_learned),
        steady_rate=edited("parts.NoiseTracker._look", " - fall", ""),
        calibration=replaced("parts._tracking._calibration", lambda *_: 1.0),
    )
    | caught(
        by(robust.test_predictions_no_better_than_chance_correct_nothing),
        chance=replaced("posterior._noise.is_at_chance", lambda _: False),
    )
    | caught(
        by(robust.test_a_few_labels_are_withheld_while_the_probe_teaches_and_the_log_has_their_agreement),
        withholding=replaced("parts._label_posterior.WITHHELD", 0),
    )
    | caught(
        by(probing.test_the_estimate_takes_in_the_rows_that_a_sampler_draws_late),
        latecomers=edited("parts._probing.FeatureProbe.update", "last or ", ""),
    )
    | caught(
        by(robust.test_withheld_labels_move_the_weight_to_a_network_that_is_better_than_the_probe),
        weighing_the_models=replaced("posterior._trust.SPREAD", 0.01),
    )
    | caught(
        by(robust.test_a_network_that_begins_to_memorise_is_read_as_it_was_before),
        earlier_predictions=edited("parts.LabelPosterior._led_by_probe", "earlier_fit > fit", "False"),
    )
    | caught(
        by(robust.test_a_label_counts_for_less_once_the_network_is_past_its_best),
        tempering=edited("parts.LabelPosterior._revise", "self.strength * self._past_best", "0"),
    )
    | caught(
        by(robust.test_a_probe_of_pictures_vouches_for_noise_that_the_network_has_memorised_and_only_weighs_labels),
        sound_probe=altered("posterior._trust.ProbeVerdict.of", lambda own: own._replace(is_sound=False)),
    )
    | caught(
        by(robust.test_a_class_that_the_probe_cannot_see_keeps_its_labels),
        untaught_classes=altered("parts.LabelPosterior._untaught", torch.zeros_like),
    )
    | caught(
        by(robust.test_a_shift_of_the_predictions_towards_one_class_is_undone),
        alignment=altered("posterior._trust.aligning_bias", lambda bias: 0 * bias),
    )
    | caught(
        by(robust.test_checkpoints_hold_the_average_and_training_does_not_feel_it),
        weight_averaging=skipped("parts.WeightAverage._sample"),
    )
    | caught(
        by(robust.test_the_average_hardly_lags_in_a_short_run),
        short_average_at_first=edited("parts.WeightAverage._blend", "self._settling", "0"),
    )
    | caught(
        by(checked.test_checked_rows_train_as_given_until_half_way_and_then_as_checked_with_more_weight),
        checked_weight=replaced("parts._teaching.checked_weight", lambda share: 1),
        evidence_first=edited("parts._teaching.Teaching.begin_if_due", "run.epoch < due", "False"),
    )
    | caught(
        by(checked.test_the_other_rows_train_on_what_the_checked_ones_teach),
        taught_posterior=replaced("posterior._teacher._lead", lambda *_: 0.0),
        taught_features=skipped("parts._probing.taught_scores"),
    )
    | caught(
        by(checked.test_with_no_features_checked_rows_still_teach_which_labels_stand_for_another_class),
        taught_pairs=replaced("posterior._teacher._PAIR", 0.0),
    )
    | caught(
        by(checked.test_checked_labels_with_a_slip_are_named_and_spoil_neither_the_rate_nor_the_other_rows),
        unrelated_labels=replaced("posterior._vetting._are_unrelated", lambda *_: False),
        lopsided_sample=replaced("posterior._vetting._divergence", lambda *_: 0.0),
    )
    | caught(
        by(checked.test_verified_rows_of_clean_data_change_nothing),
        only_if_it_proves_better=replaced("posterior._teacher._lead", lambda *_: 1.0),
    )
    | caught(
        by(checked.test_the_evidence_is_not_revised_once_the_network_trains_on_checked_labels),
        evidence_is_closed=together(
            edited("parts._teaching.Teaching._learn", "= True, tracker", "= False, tracker"),
            edited("parts.LabelPosterior._announce", "self.teaching.began or ", ""),
        ),
    )
    | caught(
        by(checked.test_a_review_chosen_by_its_answers_does_not_spoil_the_other_labels),
        chosen_by_answer=replaced("posterior._teacher._chosen_by_answer", lambda *_: False),
        ordinary_rate=replaced("posterior._teacher._FEWEST_VERIFIED", 0),
    ),
    ln.LabelAuditCallback: caught(
        by(audit.test_the_flags_are_the_labels_disputed_before_memorisation),
        onset_of_memorisation=edited("parts.NoiseTracker._look", "learning = measured", "learning = True"),
    )
    | caught(
        by(audit.test_the_first_epoch_gives_way_to_the_second_however_loudly_it_protests),
        underfitted_epochs=replaced("parts.NoiseTracker._was_underfitted", lambda *_: False),
    )
    | caught(
        by(audit.test_predictions_are_averaged_over_the_epochs),
        mean_prediction=edited("parts.NoiseTracker._process", "2 / (visits + 1)", "visits / visits"),
    )
    | caught(
        by(audit.test_the_margins_are_averaged_evenly),
        area_under_the_margin=edited("parts.ClassAuditor._process", "mean + (margins - mean) / visits", "margins"),
    )
    | caught(
        by(audit.test_of_two_equally_disputed_labels_the_one_that_the_noise_explains_is_more_suspect),
        posterior_under_t=edited("posterior._scores.score_labels", ".add_(doubt_of(noise))", ".fill_(1)"),
    )
    | caught(
        by(audit.test_a_network_cannot_hide_noise_that_the_probe_is_sure_of),
        probe_as_witness=replaced("parts.NoiseTracker._probe_support", 0.0),
    )
    | caught(
        by(audit.test_a_perfect_predictor_of_the_noisy_labels_still_shows_the_noise),
        anchors=replaced("posterior._evidence.NETWORK_ANCHORS", 0.0),
    )
    | caught(
        by(probing.test_no_row_is_predicted_from_its_own_label),
        folds=edited("posterior._probe._round", "!= torch.arange(_FOLDS)", "!= -1 - torch.arange(_FOLDS)"),
    )
    | caught(
        by(probing.test_refitting_undoes_flips_that_nearly_outvote_the_truth),
        refitting=replaced("posterior._probe._ROUNDS", 1),
    )
    | caught(
        by(probing.test_classes_that_no_plane_divides_are_found_among_idle_columns),
        kernel=replaced("posterior._probe._through_kernel", lambda points: points),
    )
    | caught(
        by(probing.test_classes_of_many_small_clusters_are_found),
        neighbours=edited("posterior._probe._with_neighbours", "noise.weights[1] * votes.log()", "0"),
    )
    | caught(
        by(probing.test_a_row_borrows_from_its_nearest_only_if_that_agrees_with_more_labels),
        smoothing=edited("posterior._probe._with_neighbours", ".log(), 0.5)", ".log(), 0.0)"),
    ),
    ln.ELRCallback: caught(
        by(labels.test_elr_on_the_first_two_visits),
        penalty=ignored("penalty"),
        running_target=replaced("callbacks._elr.elr_update", lambda targets, probs, beta: probs),
    ),
    ln.ELRPlusModule: caught(
        by(labels.test_elr_plus_follows_its_recipe_written_out),
        compute_loss=plain,
        regulariser=altered("modules._elr_plus.elr_penalty", torch.zeros_like),
        running_targets=replaced("modules._elr_plus.elr_update", lambda targets, probs, beta: probs),
        weight_averaging=edited("begin_step", "self.average_decay", "0"),
        decay_ramp=edited("begin_step", "self._ramp()", "1"),
        mixup=replaced("modules._elr_plus.mixup", lambda generator, alpha, valid, *tensors: tensors),
        strength_ramp=edited("compute_loss", "self.ramp_strength", "False"),
        label_refinement=edited("compute_loss", "self.refine_labels", "False"),
        joint_prediction=ONE_NETWORK,
    )
    | caught(
        by(labels.test_elr_plus_takes_each_networks_targets_from_the_other),
        targets_from_the_other=edited("observe", "reversed(step.networks)", "step.networks"),
    ),
    ln.JointOptimizationCallback: caught(
        by(labels.test_joint_optimisation_in_each_phase),
        target=ignored("target"),
        penalty=ignored("penalty"),
        prior_term=altered("callbacks._joint_optimization.prior_penalty", torch.zeros_like),
        entropy_term=altered("callbacks._joint_optimization.entropy", torch.zeros_like),
        retraining_without_penalties=edited("penalty", 'self.phase.name == "retraining"', "False"),
    )
    | caught(
        by(labels.test_joint_optimisation_trains_on_the_mean_of_recent_predictions_and_keeps_the_last),
        warm_up=NO_WARM_UP,
        mean_of_recent_predictions=edited("observe", "step.epoch % len(self.recent)", "0"),
    )
    | caught(by(labels.test_joint_optimisation_retrains_from_the_initial_weights), new_network=skipped("Run.rewind")),
    ln.SELFIECallback: caught(
        by(labels.test_selfie_trains_on_small_losses_and_on_the_latest_steady_predictions),
        target=ignored("target"),
        weight=ignored("weight"),
        warm_up=NO_WARM_UP,
        small_loss_selection=altered("callbacks._selfie.small_loss", torch.ones_like),
        training_on_the_refurbished=edited("weight", "| (mended == 1)", ""),
        steadiness=edited("observe", "self.uncertainty", "9"),
        keeping_the_latest_label=edited("observe", "self.refurbished.read(step)", "_NONE"),
    )
    | caught(
        by(labels.test_a_selfie_restart_rewinds_weights_and_histories_but_keeps_labels),
        restart=skipped("Run.rewind"),
        clearing_histories=edited("begin_phase", "self.predictions.values.fill_(_NONE)", "pass"),
    ),
    ln.SelfPacedCallback: caught(
        by(curricula.test_self_paced_learning_warms_up_and_then_trains_below_the_age),
        weight=ignored("weight"),
        warm_up=edited("weight", 'self.phase.name == "warm-up"', "False"),
    )
    | caught(
        by(curricula.test_geometric_pacing_multiplies_the_age),
        geometric_growth=edited("begin_epoch", "self.growth or", "1 or"),
    )
    | caught(
        by(curricula.test_quantile_pacing_admits_a_growing_share),
        rising_quantile=edited("begin_epoch", "* risen", "* 0"),
        stopping_at_the_clean_share=replaced("noise_rate", 0.0),
    ),
    ln.MentorNetModule: caught(
        by(curricula.test_the_predefined_curriculum_burns_in_follows_the_moving_quantile_and_ends_soft),
        compute_loss=edited("compute_loss", "weights * self._undropped[step.ids]", "None"),
        curriculum=altered("example_weights", torch.ones_like),
        burn_in=edited("compute_loss", 'self.phase.name != "burn-in"', "True"),
        moving_quantile=edited("compute_loss", "running_quantile(self._threshold", "running_quantile(None"),
        softening=replaced("modules._mentornet._SOFT_FROM", 2),
    )
    | caught(
        by(curricula.test_the_loss_is_divided_by_the_batch_and_burn_in_drops_half),
        dropout=edited("compute_loss", "* self._undropped[step.ids]", ""),
        division_by_the_batch=edited("compute_loss", "normalise=False", "normalise=True"),
    )
    | caught(
        by(curricula.test_weight_decay_follows_the_mean_weight),
        scaled_weight_decay=edited("begin_epoch", "* self._mean_weight", ""),
    )
    | caught(
        by(curricula.test_spade_steps_the_stored_weights),
        spade=replaced("modules._mentornet.spade_step", lambda weights, *_: weights),
    )
    | caught(
        by(curricula.test_each_curriculum_prefers_right_labels, curriculum="approximate"),
        approximate_mentor=skipped("selection.Mentor.fit_curriculum"),
    )
    | caught(
        by(curricula.test_a_data_driven_mentor_is_refitted_after_rate_drops_and_serves_another_dataset),
        data_driven_mentor=skipped("selection.Mentor.fit"),
        refitting=edited("begin_epoch", "self._fitted_at_rate = rate", "self._fitted_at_rate = 0"),
    ),
    ln.PESCallback: caught(by(pes.test_what_trains_and_what_is_reset_at_each_epoch, keep_frozen=False), **BLOCKS)
    | caught(
        by(pes.test_the_last_phase_trains_on_examples_confident_over_two_visits_with_the_classes_balanced),
        weight=ignored("weight"),
        two_visits=edited("parts.ConfidentExamples.choose", ".sum(1)", "[:, 0]"),
        **CONFIDENT,
    )
    | caught(
        by(pes.test_later_blocks_learn_at_a_scaled_rate_that_the_optimiser_never_keeps),
        rate_of_later_blocks=edited("parts.ProgressiveBlocks.phases", "self._lr_scale", "1"),
    ),
    ln.PESSemiModule: caught(by(pes.test_pes_semi_stops_its_blocks_early_too), **BLOCKS)
    | caught(
        by(mixmatch.test_pes_semi_follows_its_recipe_written_out),
        cap_on_class_weights=replaced("modules._pes_semi._LARGEST_CLASS_WEIGHT", torch.inf),
        guessing=edited("compute_loss", "labelled[:, None], as_distribution", "step.valid[:, None], as_distribution"),
        sharpening=replaced("modules._pes_semi.sharpen", lambda probs: probs),
        milder_mixup_later=edited("begin_epoch", "2 * run.epoch >= run.planned_epochs", "0"),
        **CONFIDENT,
        **MIXMATCH,
    ),
    ln.DivideMixModule: caught(
        by(mixmatch.test_dividemix_follows_its_recipe_written_out),
        warm_up=edited("begin_epoch", "self._mixing = False", "self._mixing = True"),
        confidence_penalty=altered("modules._dividemix.entropy", torch.zeros_like),
        co_guessing=edited("compute_loss", "clean[:, None]), guessed", "clean[:, None]), own.probs"),
        prior_penalty=altered("modules._dividemix.prior_penalty", torch.zeros_like),
        joint_prediction=ONE_NETWORK,
        **MIXMATCH,
    )
    | caught(
        by(mixmatch.test_dividemix_refines_with_the_other_networks_split),
        co_divide=edited("compute_loss", ".flip(1)", ""),
        refinement=edited("compute_loss", "own.probs.lerp(given, clean[:, None])", "given"),
        guessing=edited("compute_loss", "clean[:, None]), guessed", "clean[:, None]), given"),
        sharpening=replaced("modules._dividemix.sharpen", lambda probs: probs),
    )
    | caught(
        by(mixmatch.test_dividemix_trusts_no_disputed_label_under_pair_flips),
        disputed_labels=edited("observe", "self.distrust_disputed:", "False:"),
        no_better_than_a_guess=edited("begin_epoch", "self.distrust_disputed", "False"),
    )
    | caught(
        by(mixmatch.test_dividemix_keeps_hard_examples_where_wrong_labels_stand_out, distrust="auto"),
        only_under_lopsided_noise=edited("observe", 'self.distrust_disputed == "auto"', "False"),
    )
    | caught(
        by(mixmatch.test_dividemix_splits_undisputed_labels_by_their_losses),
        mixture_split=altered("modules._dividemix.clean_probability", torch.ones_like),
    )
    | caught(
        by(mixmatch.test_dividemix_can_divide_by_the_mean_of_recent_losses, history=2),
        loss_history=edited("begin_epoch", "table.values.clamp_min(0).sum(1) / visits", "table.values[:, 0]"),
    ),
    ln.CoTeachingModule: caught(by(two.test_co_teaching_drops_a_growing_share), **SMALL_LOSSES)
    | caught(by(two.test_co_teaching_trains_each_network_on_the_others_picks), swap=NO_SWAP)
    | caught(
        by(two.test_the_rate_is_estimated_and_true_labels_only_score), estimated_rate=skipped("parts.NoiseRate.update")
    )
    | caught(
        by(two.test_class_aware_selection_keeps_a_class_that_plain_selection_starves),
        class_aware_selection=edited("select", "self.class_aware", "False"),
    ),
    ln.CoTeachingPlusModule: caught(
        by(two.test_co_teaching_plus_begins_as_co_teaching), warm_up=NO_WARM_UP, **SMALL_LOSSES
    )
    | caught(
        by(two.test_co_teaching_plus_selects_among_the_disagreements),
        disagreement=altered("disagreement", torch.ones_like),
        swap=NO_SWAP,
    )
    | caught(
        by(two.test_forget_rate_schedules),
        increasing_schedule=edited("forget_rate", 'self.schedule == "constant"', "True"),
    ),
    ln.DecouplingModule: caught(
        by(two.test_decoupling_trains_on_the_disagreements),
        compute_loss=plain,
        disagreement=altered("disagreement", torch.ones_like),
    )
    | caught(by(two.test_decoupling_warms_up_on_everything), warm_up=edited("compute_loss", "self.warmup_epochs", "0"))
    | caught(
        by(two.test_decoupling_damps_a_tiny_selection, differing=1),
        damping=replaced("modules._decoupling._SMALLEST_SHARE", 1e-9),
    ),
    ln.JoCoRModule: caught(
        by(two.test_jocor_drops_a_growing_share),
        selection_on_the_joint_loss=edited("compute_loss", "choose(step, joint)", "choose(step, a.losses + b.losses)"),
        **SMALL_LOSSES,
    )
    | caught(
        by(two.test_jocor_selects_on_the_joint_loss),
        co_regularisation=edited("compute_loss", "* divergence", "* 0"),
    ),
    ln.LossCorrectionCallback: caught(by(BY_HAND), loss=ignored("loss"))
    | caught(by(BY_HAND, correction="forward"), forward=edited("_adopt", "else mixed", "else torch.eye(len(mixed))"))
    | caught(by(BY_HAND, correction="backward"), inversion=edited("_adopt", "torch.linalg.inv(mixed)", "mixed"))
    | caught(
        by(BY_HAND, correction="reweighting"),
        detached_weight=edited("losses.reweighted_loss", "weight.detach()", "weight"),
    )
    | caught(by(transition.test_reweighting_starts_from_a_network_trained_with_cross_entropy), warm_up=NO_WARM_UP)
    | caught(
        by(transition.test_a_least_probability_bounds_backward_correction),
        least_probability=edited("loss", "if self.min_probability", "if False"),
    )
    | caught(
        by(transition.test_the_callback_estimates_an_asymmetric_matrix_on_a_module_with_no_forward, estimator="counts"),
        estimate=NO_ESTIMATE,
    ),
    ln.DualTCallback: caught(
        by(transition.test_dual_t_corrects_by_the_worked_matrix_after_its_warm_up),
        loss=ignored("loss"),
        anchors=altered("estimation._anchors.anchor_transition", identity),
        counts=altered("estimation._anchors.count_transition", identity),
    ),
    ln.TRevisionModule: caught(by(REWEIGHTS, kind=ln.TRevisionModule), noisy_validation=CLEAN_POSTERIOR, **REWEIGHTING)
    | caught(by(transition.test_t_revision_estimates_an_asymmetric_matrix), estimate=NO_ESTIMATE)
    | caught(by(PHASES, kind=ln.TRevisionModule), best_epoch=skipped("BestWeights.offer"), revision=NO_SLACK)
    | caught(
        by(transition.test_the_papers_revision_matches_the_worked_gradient),
        gradient_through_the_weight=edited("reweighted_losses", "detach_weight=False", "detach_weight=True"),
        renormalisation=edited("with_slack", "/ matrices.sum(-1, keepdim=True).clamp_min(1e-12)", ""),
    )
    | caught(
        by(transition.test_by_default_the_network_is_corrected_forward_and_the_slack_reads_sharp_predictions),
        forward_correction=edited("reweighted_losses", 'self.correction == "forward"', "False"),
        sharpening=edited("reweighted_losses", "self.sharpening", "1"),
    ),
    ln.PTDModule: caught(
        by(REWEIGHTS, kind=ln.PTDModule),
        noisy_validation=replaced("_noisy_log_probs_at", lambda module, weights, logits: logits.log_softmax(1)),
        **REWEIGHTING,
    )
    | caught(by(PHASES, kind=ln.PTDModule), best_epoch=skipped("BestWeights.offer"), revision=NO_SLACK)
    | caught(
        by(transition.test_ptd_mixes_the_matrices_of_its_parts),
        matrix_per_example=edited("compute_loss", "self.mixtures.read(step).T[:, None, :]", "1 / self.parts"),
        forward_correction=edited("reweighted_losses", 'self.correction == "forward"', "False"),
    )
    | caught(
        by(transition.test_ptd_finds_the_noise_of_new_examples_and_keeps_it_in_a_checkpoint, correction="forward"),
        parts=altered("modules._ptd.fit_parts", lambda parts: parts.mean(0).expand_as(parts)),
        matrices_of_the_parts=replaced("estimation._parts._fit_rows", lambda probs, weights, start, _: start),
    ),
    ln.VolMinNetModule: caught(
        by(transition.test_volminnet_matches_the_worked_values),
        compute_loss=plain,
        volume_penalty=edited("compute_loss", "self.strength", "0"),
    )
    | caught(
        by(transition.test_volminnet_trains_and_validates_the_noisy_posterior_and_never_decays_its_matrix),
        forward_correction=edited("compute_loss", "step.objective(losses)", "step.objective()"),
        noisy_validation=CLEAN_POSTERIOR,
        no_weight_decay=edited("groups_beside", ', "weight_decay": 0.0', ""),
    )
    | caught(
        by(transition.test_volminnet_learns_an_asymmetric_matrix),
        learned_matrix=altered("_transition", torch.Tensor.detach),
    ),
    ln.BinaryNoisyClassifier: caught(by(CORRECTS), compute_loss=plain)
    | caught(by(CORRECTS, correction="unbiased"), unbiased=replaced("modules._flips.unbiased_weights", uncorrected))
    | caught(by(CORRECTS, correction="costs"), costs=replaced("modules._flips.cost_weights", uncorrected))
    | caught(
        by(CORRECTS, correction="reweighting"), reweighting=replaced("modules._flips.importance_weights", uncorrected)
    )
    | caught(by(binary.test_the_rates_and_the_prior_are_estimated), estimated_rates=NO_RATES)
    | caught(
        by(binary.test_a_quarter_of_the_examples_is_not_trained_on_while_rates_are_estimated),
        holding_out=edited("compute_loss", "self.flip_rates.trained_on(step)", "step.valid"),
    )
    | caught(by(binary.test_the_non_negative_risk_stops_memorisation), non_negative_risk=NO_PAUSE)
    | caught(
        by(UNLABELLED, separate_sets=False, options={"class_prior": 0.2}),
        rate_from_the_prior=edited("note_confusion", "self._prior is not None", "False"),
    )
    | caught(
        by(UNLABELLED, separate_sets=True, options={"class_prior": 0.2}),
        shift_to_the_populations_prior=altered("_priors", lambda priors: (priors[0], priors[0])),
    ),
    ln.MultiLabelNoisyClassifier: caught(
        by(multi_label.test_the_loss_is_the_sum_of_each_observed_labels_unbiased_loss),
        compute_loss=plain,
        correction=replaced("modules._flips.unbiased_weights", uncorrected),
        masking_the_unobserved=edited("modules.FlipClassifier.compute_loss", "(labels != NO_LABEL) & ", ""),
    )
    | caught(by(multi_label.test_a_class_whose_estimated_error_is_below_zero_is_paused), non_negative_risk=NO_PAUSE)
    | caught(
        by(multi_label.test_rates_are_estimated_and_the_audit_finds_the_flips, options={}),
        estimated_rates=NO_RATES,
        rates_per_label=edited("parts.FlipRates.end_epoch", "self._per_label", "False"),
    )
    | caught(
        by(multi_label.test_the_trace_penalty_lowers_the_rank),
        trace_penalty=edited("compute_loss", "if self.trace_penalty", "if False"),
    ),
}

# With labels per token or pixel.
FORMULA, WORKING = "posterior._positions.position_targets", "posterior._positions.working_transition"
DECISIONS[ln.RobustTrainingCallback] |= (
    caught(
        by(positions.test_targets_are_the_sharpened_posterior),
        leading_odds_squared=edited(FORMULA, "odds.relu()", "0 * odds"),
        small_labels_squared=edited(FORMULA, "1 + sharpening * small", "1 + 0 * small"),
        likelihood_squared_in_pictures=edited(FORMULA, "1 if in_sequences else power", "1"),
        and_not_in_sequences=edited(FORMULA, "1 if in_sequences else power", "power"),
    )
    | caught(
        by(positions.test_the_working_transition_is_limited),
        floor_of_f1=edited(WORKING, ".maximum(f1[:, None])", ""),
        least_kept=edited(WORKING, ".clamp_min(_LEAST_KEPT)", ""),
        most_wrong=replaced("posterior._positions._MOST_WRONG", 1e9),
        unlearned_labels_stand=edited(WORKING, "* learned(confusion)", ""),
    )
    | caught(
        by(positions.test_a_class_that_overlaps_the_background_does_not_run_away),
        sharpening_waits=replaced("parts._position_targets.sureness", torch.ones_like),
    )
    | caught(
        by(positions.test_a_given_rate_is_trained_by),
        given_missing_rate=replaced("parts._position_tracker.with_missing_rates", lambda own, *_: own),
    )
    | caught(
        by(positions.test_a_class_gets_no_more_of_the_background_than_its_rate_allows),
        within_shares=replaced("parts._position_tracker.within_shares", lambda own, *_: own),
    )
    | caught(
        by(positions.test_checked_sentences_are_trained_on_and_counted),
        checked_positions=altered("parts._position_checks.PositionChecks.record", lambda _: None),
        checked_weight=replaced("parts._position_targets._CHECKED_WEIGHT", 1.0),
        counted_missing_rate=skipped("parts.PositionTracker._count_missing"),
    )
    | caught(
        by(positions.test_checked_masks_follow_flips),
        flips=replaced("parts._alignment._flips", lambda masks: [masks]),
    )
)
RECORD = "parts.PositionAuditor.record"
DECISIONS[ln.LabelAuditCallback] |= caught(
    by(positions.test_a_visits_score_and_doubts_are_as_worked_by_hand),
    balancing=replaced("parts.PositionTracker.balanced", lambda _, probs: probs),
    power=edited(RECORD, ".square().square().square()", ""),
    first_visit_left_out=edited(RECORD, "(visits - 1)", "visits"),
    moved_positions_not_averaged=edited("parts._snapshots.SnapshotTables._write", ".where(is_same, 1)", ""),
) | caught(
    by(positions.test_a_long_fit_does_not_wear_the_audit_away),
    settling=replaced("parts._position_tracker._LEARNED", 2.0),
    scores_stop=replaced("parts._position_tracker._MEMORISED", 2.0),
)
BY_LABEL = replaced("parts.NoiseRate.by_label", lambda own, rate: torch.full_like(own._positions.shares, rate))
for method in (ln.SelfPacedCallback, ln.CoTeachingModule):
    DECISIONS[method] |= caught(
        by(positions.test_selection_drops_from_the_label_that_is_wrong, method=method), rate_by_label=BY_LABEL
    )
DECISIONS[ln.LossCorrectionCallback] |= caught(
    by(positions.test_loss_correction_estimates_what_is_left_unmarked),
    position_transition=altered("parts.PositionTracker.settled_transition", identity),
)
BELIEFS = "parts._feature_posterior"
DECISIONS[ln.FineTuningModule] = (
    caught(
        by(tuning.test_the_targets_are_the_revised_prior_times_the_likelihood),
        compute_loss=plain,
        revised_prior=replaced(f"{BELIEFS}._RATE", 0.0),
        fresh_predictions=replaced(f"{BELIEFS}._FIRST_RATE", 0.5),
        gentle_start=replaced(f"{BELIEFS}._FIRST_SHARPENING", 1.0),
        frozen_prior=skipped("parts.FeaturePosterior.prepare"),
        squared_prior=replaced(f"{BELIEFS}.certainty", lambda _: 0.0),
    )
    | caught(
        by(tuning.test_with_no_certain_noise_only_a_good_prior_is_sharpened),
        good_prior=replaced(f"{BELIEFS}.ramp", lambda *_: 1.0),
        weak_prior=replaced(f"{BELIEFS}.ramp", lambda *_: 0.0),
    )
    | caught(by(tuning.test_the_frozen_stage_is_a_classifier), last_layer=skipped(f"{BELIEFS}.fit_last_layer"))
    | caught(
        by(tuning.test_weak_features_overturn_no_more_labels_than_an_audit_would_flag),
        scaled_confusion=replaced(f"{BELIEFS}.share_to_flag", lambda _: 1.0),
    )
    | caught(by(tuning.test_a_hard_rare_class_keeps_its_share), alignment=replaced(f"{BELIEFS}._LEAST_SHARE", 0.0))
    | caught(
        by(tuning.test_features_at_chance_leave_the_labels_alone),
        at_chance=replaced(f"{BELIEFS}._is_guessing", lambda _: False),
    )
    | caught(
        by(tuning.test_the_stage_that_validates_better_is_kept, rate=1000.0),
        keeps_frozen=skipped("end_validation"),
    )
    | caught(
        by(tuning.test_batch_norm_keeps_its_statistics_and_the_rate_follows_the_weights),
        statistics=replaced("train", torch.nn.Module.train),
        schedule=replaced("modules._fine_tuning._rate_at", lambda *_: 1.0),
    )
    | caught(by(tuning.test_checked_labels_are_certain_and_teach), checked=skipped(f"{BELIEFS}._known"))
)
DECISIONS[ln.SOPCallback] = (
    caught(
        by(sop.test_the_loss_and_the_steps_of_u_and_v_on_the_worked_example),
        loss=ignored("loss"),
        squared_error=edited("loss", "missed.square().sum(1)", "0 * missed.sum(1)"),
        absorbed_label=edited("_corrected", "softmax(1) + raised", "softmax(1)"),
        absorbed_class=edited("_corrected", " - lowered.detach()", ""),
        v_learns_from_the_error_alone=edited("_corrected", "lowered.detach()", "lowered"),
    )
    | caught(
        by(sop.test_sop_plus_adds_consistency_and_balance),
        penalty=ignored("penalty"),
        consistency=edited("penalty", "if self.consistency", "if False"),
        balance=edited("penalty", "if self.balance", "if False"),
    )
    | caught(
        by(sop.test_the_parameters_wait_while_the_network_learns_fast),
        warm_up=edited("begin_step", "self._warm_up.over", "True"),
        until_it_slows=edited("callbacks._sop._WarmUp.end_epoch", "slowed or", ""),
        not_on_a_plateau=edited("callbacks._sop._WarmUp.end_epoch", "has_begun and", ""),
        half_at_most=edited("callbacks._sop._WarmUp.end_epoch", "2 * (run.epoch + 1)", "0"),
    )
    | caught(by(sop.test_a_short_run_starts_further_from_zero), scale=edited("prepare", "or usual", "or 1e-8"))
)
DECISIONS[ln.ProMixModule] = caught(
    by(promix.test_promix_follows_its_recipe_written_out),
    compute_loss=plain,
    by_class=edited("begin_epoch", "dropped[labels], labels", "0.5"),
    confident_labels=edited("_trust", "step.labels) > self.confidence", "step.labels) > 1"),
    relabelling=edited("_trust", "not self._relabels", "True"),
    strong_view=edited("_terms", "torch.cat([strong,", "torch.cat([inputs,"),
    mixup=edited("_terms", "min(draw, 1 - draw)", "0.0"),
    fmix=edited("_terms", "inputs[pasted].where(mask, inputs)", "inputs"),
    spare_head=edited("_terms", "torch.add(*both)", "next(both)"),
    guesses=replaced("modules._promix._GUESS_WEIGHT", 0.0),
    sharpening=replaced("modules._promix.sharpen", lambda probs: probs),
    ramp=edited("begin_epoch", "min(progress, 1.0)", "1.0"),
    debiasing=skipped("end_epoch"),
) | caught(
    by(promix.test_relabelling_needs_both_networks_and_fills_nine_tenths_of_a_batch_at_most),
    agreement=edited("_trust", " & (classes[0] == classes[1])", ""),
    limit=replaced("modules._promix._MOST_OF_A_BATCH", 1.0),
)
