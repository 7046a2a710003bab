"""jaxoplanet gives the same results with jaxcau's ObjectStack in place of its own."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close
from jaxoplanet.light_curves import limb_dark_light_curve
from jaxoplanet.orbits import keplerian

import jaxcau

TIMES = jnp.linspace(-0.2, 0.2, 9)
ECCENTRIC = {"eccentricity": 0.2, "omega_peri": 0.3}


def observe(radius, extras):
    system = keplerian.System(keplerian.Central(mass=1.0, radius=1.0))
    for number, extra in enumerate(extras):
        system = system.add_body(
            period=3.0 + number, radius=radius, mass=1e-3, impact_param=0.3, **extra
        )
    flux = limb_dark_light_curve(system, jnp.array([0.3, 0.2]))(TIMES)
    return flux.sum(), (flux, system.position(TIMES), system.radial_velocity(TIMES), system.radius)


@pytest.mark.parametrize("extras", [[{}, {}], [{}, ECCENTRIC, {}]], ids=["alike", "mixed"])
def test_a_system_and_its_light_curve(extras, monkeypatch):
    def run():
        return jax.jit(jax.grad(lambda radius: observe(radius, extras), has_aux=True))(0.1)

    expected = run()
    monkeypatch.setattr(keplerian, "ObjectStack", jaxcau.ObjectStack)
    assert isinstance(keplerian.System()._body_stack, jaxcau.ObjectStack)
    assert_close(run(), expected)
