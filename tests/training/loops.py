"""Small training loops with known answers (model-labelled). Each takes the device to run on.

In a faulty one, the line that its finding must name ends with `# here`.
"""

import collections
import copy
import pickle
import random
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

FAULTY, NOTED, HEALTHY = {}, {}, {}
CPU_ONLY = set()


def faulty(kind, table=FAULTY):
    def add(loop):
        table[loop.__name__] = kind, loop
        return loop

    return add


def noted(kind):
    return faulty(kind, NOTED)


def healthy(loop):
    HEALTHY[loop.__name__] = loop
    return loop


def cpu_only(loop):
    CPU_ONLY.add(loop.__name__)
    return loop


def mlp(device, *middle, outputs=1):
    return nn.Sequential(nn.Linear(4, 8, device=device), *middle, nn.Tanh(), nn.Linear(8, outputs, device=device)).to(
        device
    )


def batch(device, rows=8):
    x = torch.randn(rows, 4)
    return x.to(device), x.sum(1, keepdim=True).to(device)


def loss_of(model, device):
    x, y = batch(device)
    return F.mse_loss(model(x), y)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, optimizer, device, steps=20):
    for _ in range(steps):
        update(optimizer, loss_of(model, device))


def score(model, device):
    model.eval()
    with torch.no_grad():
        return loss_of(model, device)


def gan(device):
    maker, critic = mlp(device, nn.BatchNorm1d(8), outputs=4), mlp(device, nn.Dropout(0.1))
    return maker, critic, Adam(maker.parameters(), 0.01), Adam(critic.parameters(), 0.01)


# Gradients that are not cleared


@faulty("stale-gradient")
def never_cleared(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(6):
        loss_of(model, device).backward()  # here
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@faulty("stale-gradient")
def cleared_once_an_epoch(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(6):
            for _ in range(2):
                loss_of(model, device).backward()  # here
            optimizer.step()


@faulty("stale-gradient")
def a_parameter_outside_the_model_is_not_cleared(device):
    model, gain = mlp(device), nn.Parameter(torch.ones((), device=device))
    optimizer = Adam([*model.parameters(), gain])
    for _ in range(6):
        model.zero_grad()
        (loss_of(model, device) * gain).backward()  # here
        optimizer.step()


@faulty("stale-gradient")
def clearing_stops_late_in_the_run(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for step in range(140):
        if step < 60:
            optimizer.zero_grad()
        loss_of(model, device).backward()  # here
        optimizer.step()


@faulty("stale-gradient")
def cleared_at_every_third_step(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for step in range(9):
        loss_of(model, device).backward()  # here
        optimizer.step()
        if step % 3 == 2:
            optimizer.zero_grad()


@faulty("stale-gradient")
def not_cleared_in_a_closure(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(6):
        optimizer.step(lambda: loss_of(model, device).backward())  # here


@faulty("stale-gradient")
def the_generators_pass_leaks_into_the_critic(device):
    maker, critic, make, judge = gan(device)
    for _ in range(6):
        (critic(maker(batch(device)[0]).detach()).mean() - critic(batch(device)[0]).mean()).backward()  # here
        judge.step()
        judge.zero_grad()
        (-critic(maker(batch(device)[0])).mean()).backward()
        make.step()
        make.zero_grad()


@faulty("stale-gradient")
def not_cleared_by_a_hand_written_update(device):
    model = mlp(device)
    for _ in range(8):
        loss_of(model, device).backward()  # here
        for parameter in model.parameters():
            parameter.data -= 0.001 * parameter.grad


@healthy
def accumulation(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(16):
        total = 0
        for _ in range(14):
            loss = loss_of(model, device)
            loss.backward()
            total += loss
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@healthy
def cleared_through_data(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(8):
        loss_of(model, device).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@healthy
def gradients_are_copied_in_from_a_twin(device):
    model, twin = mlp(device), mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(8):
        twin.zero_grad()
        loss_of(twin, device).backward()
        for parameter, other in zip(model.parameters(), twin.parameters()):
            parameter.grad.data.copy_(other.grad)
        optimizer.step()
        twin.load_state_dict(model.state_dict())


@healthy
def gradients_decay_on_purpose(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(8):
        loss_of(model, device).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.mul_(0.5)


@healthy
def hand_written_updates_with_accumulation(device):
    model = mlp(device)
    for step in range(24):
        loss_of(model, device).backward()
        for parameter in model.parameters() if step % 3 == 2 else ():
            parameter.data -= 0.01 * parameter.grad
            parameter.grad.data.zero_()


@healthy
def the_usual_gan(device):
    maker, critic, make, judge = gan(device)
    noise = batch(device)[0]
    for _ in range(20):
        critic.zero_grad()
        F.softplus(-critic(batch(device)[0])).mean().backward()
        fake = maker(batch(device)[0])
        F.softplus(critic(fake.detach())).mean().backward()
        judge.step()
        maker.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        make.step()
        with torch.no_grad():
            maker(noise).cpu()


@healthy
def a_gan_whose_critic_takes_several_turns(device):
    maker, critic, make, judge = gan(device)
    for _ in range(8):
        for _ in range(5):
            update(judge, critic(maker(batch(device)[0])).mean() - critic(batch(device)[0]).mean())
        critic.eval()
        update(make, -critic(maker(batch(device)[0])).mean())
        critic.train()


@healthy
def two_optimizers_at_different_paces(device):
    model = mlp(device)
    fast, slow = Adam(model[0].parameters()), SGD(model[2].parameters(), 0.01)
    for step in range(40):
        loss_of(model, device).backward()
        for optimizer in (fast, slow) if step % 8 == 7 else (fast,):
            optimizer.step()
            optimizer.zero_grad()


@healthy
@cpu_only
def lbfgs(device):
    model, (x, y) = mlp(device), batch(device)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(20):
        optimizer.step(closure)


# Gradients that are erased


@faulty("erased-gradient")
def cleared_before_the_step(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(6):
        loss_of(model, device).backward()
        optimizer.zero_grad()  # here
        optimizer.step()


@faulty("erased-gradient")
def zeroed_by_hand_before_the_step(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(30):
        loss_of(model, device).backward()
        for parameter in model.parameters():
            parameter.grad.zero_()  # here
        optimizer.step()


@faulty("erased-gradient")
def cleared_for_each_part_of_a_batch(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for step in range(18):
        loss = loss_of(model, device)
        model.zero_grad(set_to_none=False)  # here
        loss.backward()
        if step % 3 == 2:
            optimizer.step()


@faulty("erased-gradient")
def cleared_between_two_losses(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        loss_of(model, device).backward()
        model.zero_grad()  # here
        loss_of(model, device).backward()
        optimizer.step()


@faulty("erased-gradient")
def cleared_between_two_optimizers(device):
    model = mlp(device)
    first, second = Adam(model[0].parameters()), Adam(model[2].parameters())
    for _ in range(6):
        loss_of(model, device).backward()
        first.step()
        model.zero_grad()  # here
        second.step()


@faulty("erased-gradient")
def the_step_is_forgotten(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(10):
        optimizer.zero_grad()  # here
        loss_of(model, device).backward()


@noted("erased-gradient")
def a_pass_may_be_for_an_inputs_gradient(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(6):
        model(batch(device)[0].requires_grad_()).sum().backward()
        optimizer.zero_grad()  # here
        loss_of(model, device).backward()
        optimizer.step()


@healthy
def adversarial_training(device):
    model = mlp(device, nn.Dropout(0.1))
    optimizer = Adam(model.parameters())
    for _ in range(8):
        x, y = batch(device)
        model.eval()
        F.mse_loss(model(x.requires_grad_()), y).backward()
        attack = (x + 0.1 * x.grad.sign()).detach()
        model.train()
        update(optimizer, F.mse_loss(model(attack), y))


@healthy
def sharpness_aware(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(8):
        loss_of(model, device).backward()
        shifts = [0.01 * parameter.grad for parameter in model.parameters()]
        optimizer.zero_grad()
        for parameter, shift in zip(model.parameters(), shifts):
            parameter.data += shift
        loss_of(model, device).backward()
        for parameter, shift in zip(model.parameters(), shifts):
            parameter.data -= shift
        optimizer.step()
        optimizer.zero_grad()


@healthy
def gradients_of_tasks_are_merged_by_hand(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(8):
        tasks = []
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model, device).backward()
            tasks.append([parameter.grad.clone() for parameter in model.parameters()])
        for parameter, a, b in zip(model.parameters(), *tasks):
            parameter.grad = a + b
        optimizer.step()


@healthy
def some_batches_are_dropped_after_a_warm_up(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for step in range(40):
        optimizer.zero_grad()
        loss_of(model, device).backward()
        if step > 10 and step % 4:
            optimizer.step()


@healthy
def gradients_come_from_autograd_grad(device):
    model = mlp(device, nn.Dropout(0.1))
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(20):
        gradients = torch.autograd.grad(loss_of(model, device), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient
        optimizer.step()


# Parameters that no optimizer changes


@faulty("not-optimized")
def a_layer_is_replaced(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())  # here
    model[2] = nn.Linear(8, 1, device=device)
    fit(model, optimizer, device, 10)


@faulty("not-optimized")
def a_layer_is_replaced_after_some_training(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())  # here
    fit(model, optimizer, device, 10)
    model[2] = nn.Linear(8, 1, device=device)
    fit(model, optimizer, device, 70)


@faulty("not-optimized")
def the_model_is_copied(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())  # here
    fit(copy.deepcopy(model), optimizer, device, 10)


@faulty("not-optimized")
def the_encoder_is_forgotten(device):
    encoder, decoder = mlp(device, outputs=4), mlp(device)
    optimizer = Adam(decoder.parameters())  # here
    fit(lambda x: decoder(encoder(x)), optimizer, device, 10)


@faulty("not-optimized")
def a_parameter_of_the_loss_is_forgotten(device):
    model, gain = mlp(device), nn.Parameter(torch.ones((), device=device))
    optimizer = Adam(model.parameters())  # here
    fit(lambda x: model(x) * gain, optimizer, device, 10)


@faulty("not-optimized")
def one_optimizer_never_steps(device):
    model = mlp(device)
    first = Adam(model[0].parameters())
    second = Adam(model[2].parameters())  # here
    fit(model, first, device, 12)
    return second


@faulty("not-optimized")
def a_loaded_layer_is_unfrozen_too_late(device):
    model = mlp(device)
    model.load_state_dict(mlp(device).state_dict())
    model[0].requires_grad_(False)
    optimizer = Adam(each for each in model.parameters() if each.requires_grad)  # here
    fit(model, optimizer, device, 12)
    model.requires_grad_(True)
    fit(model, optimizer, device, 12)


@faulty("not-optimized")
def the_second_fold_keeps_the_first_optimizer(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())  # here
    fit(model, optimizer, device, 10)
    model = mlp(device)
    fit(model, optimizer, device, 10)


@faulty("not-optimized")
def backward_is_forgotten(device):
    model = mlp(device, nn.Dropout(0.1))
    optimizer = Adam(model.parameters())
    for _ in range(8):
        loss_of(model, device)
        optimizer.step()  # here


@noted("not-optimized")
def an_input_is_optimized(device):
    model, x = mlp(device), batch(device)[0].requires_grad_()
    optimizer = Adam([x])  # here
    for _ in range(10):
        update(optimizer, model(x).square().mean())


@noted("not-optimized")
@cpu_only
def an_unpickled_teacher_gets_gradients(device):
    student, teacher = mlp(device), pickle.loads(pickle.dumps(mlp(device)))
    optimizer = Adam(student.parameters())  # here
    fit(lambda x: student(x) - teacher(x), optimizer, device, 10)


@noted("not-optimized")
def a_loaded_trunk_is_left_out(device):
    model = mlp(device)
    model[0].load_state_dict(nn.Linear(4, 8).state_dict())
    optimizer = Adam(model[2].parameters())  # here
    fit(model, optimizer, device, 10)


@healthy
def a_layer_joins_the_optimizer_later(device):
    model = mlp(device)
    optimizer = Adam(model[2].parameters())
    fit(model, optimizer, device, 10)
    optimizer.add_param_group({"params": model[0].parameters()})
    fit(model, optimizer, device, 10)


@healthy
def one_layer_is_updated_by_hand(device):
    model = mlp(device)
    optimizer = Adam(model[2].parameters())
    for _ in range(12):
        fit(model, optimizer, device, 1)
        for parameter in model[0].parameters():
            parameter.data -= 0.01 * parameter.grad
            parameter.grad = None


@healthy
@cpu_only
def master_weights(device):
    model = mlp(device).bfloat16()
    masters = [nn.Parameter(parameter.detach().float()) for parameter in model.parameters()]
    optimizer = Adam(masters, 1e-6)
    for _ in range(24):
        model.zero_grad()
        model(batch(device)[0].bfloat16()).float().square().mean().backward()
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master)


@healthy
def a_sweep_builds_models_and_seeds_each_run(device):
    for rate in (0.1, 0.01, 0.001):
        torch.manual_seed(1)
        model = mlp(device, nn.Dropout(0.1))
        fit(model, SGD(model.parameters(), rate), device, 10)
        score(model, device)


# Modes


@faulty("training-in-eval")
def train_is_forgotten_after_validation(device):
    model = mlp(device, nn.BatchNorm1d(8))
    optimizer = Adam(model.parameters())
    for _ in range(3):
        for _ in range(4):
            update(optimizer, model(batch(device)[0]).square().mean())  # here
        score(model, device)


@faulty("training-in-eval")
def a_baseline_is_measured_first_and_with_gradients_on(device):
    class Net(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.2, self.training)

    model = Net(4, 1).to(device).eval()
    optimizer = Adam(model.parameters())
    loss_of(model, device)
    for _ in range(4):
        update(optimizer, model(batch(device)[0]).square().mean())  # here


@faulty("training-in-eval")
def a_new_model_never_leaves_eval(device):
    model = mlp(device, nn.Dropout(0.2)).eval()
    optimizer = Adam(model.parameters())
    for _ in range(4):
        update(optimizer, model(batch(device)[0]).square().mean())  # here


@faulty("training-in-eval")
def the_script_calls_a_method_other_than_forward(device):
    class Net(nn.Sequential):
        def loss(self, x):
            return self[1](self[0](x)).square().mean()  # here

    model = Net(mlp(device), nn.Dropout(0.2))
    optimizer = Adam(model.parameters())
    for _ in range(2):
        for _ in range(4):
            update(optimizer, model.loss(batch(device)[0]))
        model.train(False)
        with torch.no_grad():
            model.loss(batch(device)[0])


@faulty("training-in-eval")
@cpu_only
def a_compiled_model_is_left_in_eval(device):
    model = torch.compile(mlp(device, nn.Dropout(0.2)), backend="eager")
    optimizer = Adam(model.parameters())
    for _ in range(2):
        for _ in range(4):
            update(optimizer, model(batch(device)[0]).square().mean())  # here
        score(model, device)


@noted("training-in-eval")
def statistics_are_frozen_for_the_last_epoch(device):
    model = mlp(device, nn.BatchNorm1d(8))
    optimizer = Adam(model.parameters())
    fit(model, optimizer, device, 5)
    score(model, device)
    model.eval()
    for _ in range(5):
        update(optimizer, model(batch(device)[0]).square().mean())  # here


@healthy
def frozen_batch_norm(device):
    model = mlp(device, nn.BatchNorm1d(8), nn.Dropout(0.1))
    optimizer = Adam(model.parameters())
    for _ in range(3):
        model.train()
        model[1].eval()
        fit(model, optimizer, device, 5)
        score(model, device)


@healthy
def the_mode_makes_no_difference(device):
    model = mlp(device, nn.Dropout(0.0), nn.LayerNorm(8))
    optimizer = Adam(model.parameters())
    with torch.no_grad():
        loss_of(model, device)
    score(model, device)
    fit(model, optimizer, device, 5)


@faulty("evaluating-in-train")
def accuracy_with_dropout_on(device):
    model = mlp(device, nn.Dropout(0.5), outputs=3)
    update(Adam(model.parameters()), model(batch(device)[0]).square().mean())
    with torch.inference_mode():
        guesses = [model(batch(device)[0]).argmax(1) for _ in range(3)]  # here
        return (torch.cat(guesses) == torch.zeros(24, device=device)).float().mean()


@faulty("evaluating-in-train")
def a_hand_written_error_without_no_grad(device):
    model = mlp(device, nn.BatchNorm1d(8))
    optimizer = Adam(model.parameters())
    for _ in range(3):
        fit(model, optimizer, device, 6)
        x, y = batch(device)
        (model(x) - y).abs().mean()  # here


@faulty("evaluating-in-train")
def the_model_returns_its_own_loss(device):
    class Net(nn.Sequential):
        def forward(self, x, y):
            return F.mse_loss(super().forward(x), y)

    model = Net(*mlp(device, nn.Dropout(0.5)))
    optimizer = Adam(model.parameters())
    for _ in range(2):
        with torch.no_grad():
            model(*batch(device))  # here
        for _ in range(3):
            update(optimizer, model(*batch(device)))


@faulty("evaluating-in-train")
def a_last_test_with_gradients_on(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    fit(model, Adam(model.parameters()), device, 3)
    F.mse_loss(model(x), y)  # here


@faulty("evaluating-in-train")
def a_script_that_only_evaluates(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with torch.no_grad():
        F.mse_loss(model(x), y)  # here


@noted("evaluating-in-train")
def the_first_loss_is_checked(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    with torch.no_grad():
        F.mse_loss(model(x), y)  # here
    fit(model, Adam(model.parameters()), device, 3)


@noted("evaluating-in-train")
def training_mode_is_asked_for(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    fit(model, Adam(model.parameters()), device, 3)
    model.train()
    with torch.no_grad():
        F.mse_loss(sum(model(x.clone()) for _ in range(4)) / 4, y)  # here


@healthy
def a_last_call_is_for_an_inputs_gradient(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    fit(model, Adam(model.parameters()), device, 3)
    torch.autograd.grad(F.mse_loss(model(x.requires_grad_()), y), x)


@noted("evaluating-in-train")
def the_training_batch_is_scored_again(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    optimizer = Adam(model.parameters())
    for _ in range(5):
        update(optimizer, F.mse_loss(model(x), y))
        with torch.no_grad():
            F.mse_loss(model(x), y)  # here


@healthy
def averaged_teacher(device):
    student = mlp(device, nn.BatchNorm1d(8), nn.Dropout(0.2))
    teacher, optimizer = copy.deepcopy(student), Adam(student.parameters())
    for _ in range(16):
        x, y = batch(device)
        with torch.no_grad():
            aim = teacher(x)
            F.mse_loss(aim, y)
        update(optimizer, F.mse_loss(student(x), aim))
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.data.lerp_(fast.data, 0.1)


@healthy
def monte_carlo_dropout(device):
    model, (x, y) = mlp(device, nn.Dropout(0.5)), batch(device)
    fit(model, Adam(model.parameters()), device, 3)
    with torch.no_grad():
        F.mse_loss(torch.stack([model(x) for _ in range(5)]).mean(0), y)


@healthy
def batch_norm_is_calibrated(device):
    model = mlp(device, nn.BatchNorm1d(8))
    fit(model, Adam(model.parameters()), device, 3)
    torch.optim.swa_utils.update_bn([batch(device) for _ in range(4)], model)


@healthy
def hard_examples_are_mined(device):
    model = mlp(device, nn.Dropout(0.1))
    optimizer = Adam(model.parameters())
    for _ in range(8):
        x, y = batch(device)
        with torch.no_grad():
            rows = F.mse_loss(model(x), y, reduction="none").flatten().topk(4).indices
        update(optimizer, F.mse_loss(model(x.index_select(0, rows)), y.index_select(0, rows)))


@healthy
def an_episode_awaits_its_backward_while_a_critic_learns(device):
    actor, critic = mlp(device), mlp(device)
    act, judge = Adam(actor.parameters()), Adam(critic.parameters())
    for _ in range(2):
        scores = []
        for _ in range(24):
            scores.append(actor(batch(device)[0]).mean())
            update(judge, loss_of(critic, device) * torch.randn(()).exp().item() ** 2)
        update(act, torch.stack(scores).sum())


# The learning rate


@faulty("lr-collapsed")
def a_decay_is_stepped_for_each_batch(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(40):
        fit(model, optimizer, device, 1)
        schedule.step()  # here


@faulty("lr-collapsed")
def a_schedule_ends_early(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 5))
    for _ in range(20):
        fit(model, optimizer, device, 1)
        schedule.step()  # here


@faulty("lr-collapsed")
def a_warm_up_is_never_stepped(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # here
    fit(model, optimizer, device)


@faulty("lr-collapsed")
def the_rate_is_zero(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 1 // 10)  # here
    fit(model, optimizer, device)


@healthy
def warm_up_by_epoch_then_cosine_to_zero(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    schedule = lr_scheduler.LambdaLR(optimizer, lambda epoch: min(epoch, 1))
    for _ in range(2):
        fit(model, optimizer, device, 15)
        schedule.step()
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in range(33):
        fit(model, optimizer, device, 1)
        schedule.step()


@faulty("lr-collapsed")
def a_plateau_is_sought_in_the_wrong_direction(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)
    for step in range(26):
        fit(model, optimizer, device, 1)
        schedule.step(-step)  # here


@healthy
def the_first_and_last_epochs_are_at_zero(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for rate in (0, 1e-3, 5e-4, 0):
        optimizer.param_groups[0]["lr"] = rate
        fit(model, optimizer, device, 20)


@healthy
def training_follows_a_search_that_went_high(device):
    model = mlp(device)
    optimizer = Adam(model.parameters(), 1.0)
    fit(model, optimizer, device, 1)
    optimizer.param_groups[0]["lr"] = 1e-5
    fit(model, optimizer, device, 12)


@healthy
def a_search_for_the_rate(device):
    model = mlp(device)
    optimizer = Adam(model.parameters(), 1e-12)
    for _ in range(40):
        fit(model, optimizer, device, 1)
        optimizer.param_groups[0]["lr"] *= 1.5


@faulty("update-lost")
@cpu_only
def small_steps_in_bfloat16(device):
    model = mlp(device).bfloat16()
    optimizer = SGD(model.parameters(), 1e-4)  # here
    fit(lambda x: model(x.bfloat16()).float(), optimizer, device)


@faulty("update-lost")
def tiny_steps_in_float32(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 1e-11)  # here
    fit(model, optimizer, device)


@healthy
def a_large_group_is_frozen_by_its_rate(device):
    model = mlp(device, nn.Linear(8, 64), nn.Linear(64, 8))
    fit(model, Adam([{"params": model[:-1].parameters(), "lr": 0}, {"params": model[-1].parameters()}]), device)


@healthy
@cpu_only
def most_rows_of_an_embedding_are_used_once(device):
    model = nn.Embedding(64, 4)
    optimizer = SGD(model.parameters(), 0.1)
    for step in range(20):
        update(optimizer, model(torch.arange(64 if step == 1 else 2)).square().mean())


@healthy
@cpu_only
def large_steps_in_bfloat16_after_a_warm_up(device):
    model = mlp(device).bfloat16()
    optimizer = Adam(model.parameters(), 0.02)
    schedule = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=25)
    for _ in range(50):
        fit(lambda x: model(x.bfloat16()).float(), optimizer, device, 1)
        schedule.step()


# GradScaler


def scaled(device, between, **options):
    model, scaler = mlp(device), torch.amp.GradScaler(device)
    optimizer = Adam(model.parameters(), **options)
    for _ in range(8):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, device)).backward()
        between(list(model.parameters()), optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()


@faulty("clipped-while-scaled")
@cpu_only
def the_norm_is_clipped_for_a_fused_optimizer(device):
    scaled(device, lambda weights, *_: nn.utils.clip_grad_norm_(weights, 5.0), fused=True)  # here


@faulty("clipped-while-scaled")
@cpu_only
def values_are_clipped_by_hand_before_unscaling(device):
    def between(weights, optimizer, scaler):
        for weight in weights:
            weight.grad.data.clamp_(-1, 1)  # here
        scaler.unscale_(optimizer)

    scaled(device, between)


@healthy
@cpu_only
def clipped_hard_after_unscaling(device):
    scaled(device, lambda w, optimizer, scaler: (scaler.unscale_(optimizer), nn.utils.clip_grad_norm_(w, 1e-3)))


@healthy
@cpu_only
def the_limit_is_scaled_too(device):
    scaled(device, lambda weights, _, scaler: nn.utils.clip_grad_norm_(weights, 0.01 * scaler.get_scale()))


@healthy
@cpu_only
def scaled_gradients_are_divided_by_a_count(device):
    scaled(device, lambda weights, *_: [weight.grad.div_(4096) for weight in weights])


# Graphs that are kept


@faulty("graph-kept")
def losses_are_listed(device):
    model, history = mlp(device), {"loss": []}
    optimizer = Adam(model.parameters())
    for _ in range(18):
        loss = loss_of(model, device)
        update(optimizer, loss)
        history["loss"].append(loss)  # here


@faulty("graph-kept")
def a_meter_adds_tensors(device):
    class Meter:
        total = 0

        def add(self, loss):
            self.total = self.total + loss  # here

    model, meter = mlp(device), Meter()
    optimizer = Adam(model.parameters())
    for _ in range(18):
        loss = loss_of(model, device)
        meter.add(loss)
        update(optimizer, loss)


@faulty("graph-kept")
def a_layer_averages_its_input(device):
    class Tracker(nn.Module):
        mean = 0

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()  # here
            return x

    model = mlp(device, Tracker())
    fit(model, Adam(model.parameters()), device, 18)


@faulty("graph-kept")
def a_hook_keeps_records_in_its_closure(device):
    def keep(seen):
        return lambda module, args, out: seen.append(types.SimpleNamespace(out=out))  # here

    model = mlp(device)
    model[1].register_forward_hook(keep([]))
    fit(model, Adam(model.parameters()), device, 18)


@faulty("graph-kept")
def validation_losses_are_kept_with_their_graphs(device):
    model, history = mlp(device), []
    optimizer = Adam(model.parameters())
    for _ in range(18):
        history.append(loss_of(model, device))  # here
        fit(model, optimizer, device, 1)


@healthy
def each_member_of_an_ensemble_keeps_its_latest_loss(device):
    models, latest = [mlp(device) for _ in range(14)], {}
    optimizers = [Adam(model.parameters()) for model in models]
    for member in [*range(14)] * 2:
        latest[member] = loss_of(models[member], device)
        update(optimizers[member], latest[member])


@healthy
def losses_are_detached_or_few(device):
    model, history, recent = mlp(device), [], collections.deque(maxlen=5)
    optimizer = Adam(model.parameters())
    for _ in range(40):
        loss = loss_of(model, device)
        update(optimizer, loss)
        history.append(loss.detach())
        recent.append(loss)


@faulty("exception")
def state_is_passed_on_with_its_graph(device):
    model, state = mlp(device, outputs=4), batch(device)[0]
    optimizer = Adam(model.parameters())
    for _ in range(3):
        state = model(state)  # here
        update(optimizer, state.square().mean())


@faulty("exception")
def state_is_kept_in_the_model_with_its_graph(device):
    class Memory(nn.Module):
        state = 0

        def forward(self, x):
            self.state = torch.tanh(x + self.state)  # here
            return self.state

    model = mlp(device, Memory())
    fit(model, Adam(model.parameters()), device, 3)


# Random numbers

SHARED = numpy.random.RandomState(0)


class Noisy(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((4,), index / 16 + float(self.draw(index)))


def fit_loader(loader, epochs=1, between=lambda epoch: None):
    model = mlp("cpu")
    optimizer = Adam(model.parameters())
    for epoch in range(epochs):
        between(epoch)
        for x in loader:
            update(optimizer, model(x[0] if isinstance(x, list) else x).square().mean())


@faulty("repeated-randomness")
@cpu_only
def workers_share_a_global_generator(device):
    fit_loader(DataLoader(Noisy(lambda index: SHARED.rand(index + 1).sum()), 2, num_workers=2))  # here


@faulty("repeated-randomness")
@cpu_only
def one_worker_starts_each_epoch_from_the_same_state(device):
    own = random.Random(0)
    fit_loader(DataLoader(Noisy(lambda _: own.random()), 4, num_workers=1), 2)  # here


@faulty("repeated-randomness")
@cpu_only
def workers_are_given_one_seed(device):
    data = Noisy(lambda _: torch.rand(()))
    fit_loader(DataLoader(data, 2, num_workers=2, worker_init_fn=lambda _: torch.manual_seed(3)))  # here


@faulty("repeated-randomness")
@cpu_only
def each_worker_streams_the_same_data(device):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)))

    fit_loader(DataLoader(Stream(), 2, num_workers=2))  # here


@faulty("repeated-randomness")
@cpu_only
def set_epoch_is_forgotten(device):
    data = TensorDataset(torch.randn(16, 4))
    fit_loader(DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0)), 2)  # here


@faulty("repeated-randomness")
def each_epoch_is_seeded_alike(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(2):
        torch.manual_seed(7)  # here
        fit(model, optimizer, device, 3)


@faulty("repeated-randomness")
def evaluation_seeds_the_generator_that_training_uses(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    for _ in range(3):
        for _ in range(3):
            update(optimizer, loss_of(model, device) * numpy.random.rand())
        numpy.random.seed(0)  # here
        score(model, device)


@healthy
@cpu_only
def workers_use_the_global_generators(device):
    data = Noisy(lambda _: random.random() + numpy.random.rand() + torch.rand(()))
    sampler = DistributedSampler(data, 1, 0)
    fit_loader(DataLoader(data, 2, sampler=sampler, num_workers=2), 2, sampler.set_epoch)


@healthy
@cpu_only
def each_sample_is_seeded_by_its_index(device):
    def draw(index):
        SHARED.seed(index)
        numpy.random.seed(index)
        return SHARED.rand() + numpy.random.rand()

    for workers in (0, 2):
        fit_loader(DataLoader(Noisy(draw), 2, num_workers=workers), 2)


@healthy
@cpu_only
def validation_repeats_its_noise(device):
    model, held_out = mlp(device), DataLoader(Noisy(lambda _: SHARED.rand()), 4, num_workers=2)
    optimizer = Adam(model.parameters())
    for _ in range(3):
        fit(model, optimizer, device, 3)
        with torch.no_grad():
            for x in held_out:
                model(x)


@healthy
def each_trial_puts_the_weights_and_the_seed_back(device):
    model = mlp(device)
    optimizer, first = SGD(model.parameters(), 0.01), copy.deepcopy(model.state_dict())
    for _ in range(3):
        torch.manual_seed(0)
        model.load_state_dict(first)
        fit(model, optimizer, device, 3)


@healthy
def seeds_differ_or_are_put_back(device):
    model, (x, y) = mlp(device), batch(device)
    optimizer = Adam(model.parameters())
    for epoch in range(4):
        random.seed(epoch)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            torch.rand(3)
        for _ in range(3):
            update(optimizer, F.mse_loss(model(x), y) * random.random())


# Updates that are not finite


@faulty("nonfinite-update")
def eps_is_zero_in_float16(device):
    model = nn.Embedding(8, 4).half().to(device)
    optimizer = Adam(model.parameters())
    for _ in range(3):
        model(torch.zeros(2, dtype=torch.long, device=device)).float().square().mean().backward()
        optimizer.step()  # here


@faulty("nonfinite-update")
def the_rate_becomes_nan(device):
    model = mlp(device)
    optimizer = SGD(model.parameters(), 0.01)
    for step in range(53):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 50 else float("nan")
        optimizer.zero_grad()
        loss_of(model, device).backward()
        optimizer.step()  # here


@faulty("nonfinite-update")
def bad_state_is_loaded_late(device):
    model = mlp(device)
    optimizer = Adam(model.parameters())
    fit(model, optimizer, device, 50)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg_sq"].neg_()
    optimizer.load_state_dict(saved)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, device).backward()
        optimizer.step()  # here


@faulty("nonfinite-backward")
@cpu_only
def the_scaler_skips_every_step(device):
    model, scaler = mlp(device), torch.amp.GradScaler(device)
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(40):
        loss = (model(batch(device)[0]) * 0).square().sum().sqrt()  # here
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@healthy
@cpu_only
def the_scaler_skips_until_its_scale_fits(device):
    model, scaler = mlp(device), torch.amp.GradScaler(device, init_scale=2.0**60)
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(model, device)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
