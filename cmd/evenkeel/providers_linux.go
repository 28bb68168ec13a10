package main

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/core/ipam"
	"github.com/evenkeel-lb/evenkeel/internal/provider"
	"github.com/evenkeel-lb/evenkeel/internal/provider/builtin"
	"github.com/evenkeel-lb/evenkeel/internal/provider/octavia"
)

// providerFlags are the settings of every provider.
type providerFlags struct {
	builtin          builtin.Options
	octavia          octavia.Options
	octaviaByDefault bool
}

// kinds lists the providers. The first that is switched on serves Services without a class.
func (f *providerFlags) kinds() []provider.Kind {
	kinds := []provider.Kind{
		builtin.Kind(f.builtin),
		octavia.Kind(f.octavia),
	}
	if f.octaviaByDefault {
		return moveToFront(kinds, v1alpha1.ReasonOctavia)
	}
	return kinds
}

func moveToFront(kinds []provider.Kind, name string) []provider.Kind {
	i := slices.IndexFunc(kinds, func(kind provider.Kind) bool { return kind.Name == name })
	return slices.Concat(kinds[i:i+1], kinds[:i], kinds[i+1:])
}

func (f *providerFlags) addTo(flags *pflag.FlagSet) {
	flags.StringSliceVar((*[]string)(&f.builtin.Sharing), "sharing-namespaces", nil,
		"namespaces whose Services may share an address with each other, or * for all")
	flags.BoolVar(&f.builtin.Probe, "probe-addresses", true,
		"have agents ask the link whether another host has an address before it is assigned")
	flags.BoolVar(&f.builtin.Stateless, "stateless", true,
		"keep connections on their pods' nodes under the traffic policy Cluster too")
	addAnnouncersFlag(flags, &f.builtin.Announcers)

	flags.StringVar(&f.octavia.Config, "cloud-config", "",
		"a cloud.conf, a clouds.yaml or a folder with one; switches the Octavia provider on")
	flags.StringVar(&f.octavia.ClusterName, "cluster-name", "kubernetes",
		"the name in Octavia's load balancers; the cloud controller's --cluster-name")
	flags.StringVar((*string)(&f.octavia.Members), "octavia-members", string(octavia.Nodes),
		"pods or nodes, unless a Service says otherwise")
	flags.BoolVar(&f.octaviaByDefault, "octavia-by-default", true,
		"with --cloud-config, give Services without a class to Octavia")
}

func newProviderFlags() *providerFlags {
	return &providerFlags{octavia: octavia.Options{Dialer: new(net.Dialer)}}
}

func (f *providerFlags) check() error {
	return errors.Join(checkAnnouncers(f.builtin.Announcers), checkSharing(f.builtin.Sharing), f.octavia.Validate())
}

func checkSharing(namespaces []string) error {
	for _, namespace := range namespaces {
		if namespace != ipam.AllNamespaces && len(validation.IsDNS1123Label(namespace)) > 0 {
			return fmt.Errorf("--sharing-namespaces has %q: list namespaces, with commas and no spaces, or write *",
				namespace)
		}
	}
	return nil
}
